// Memory, which is protected whenever the driver's would be out of reach, and who may access it.

#ifndef ADDRESSES
#define ADDRESSES SIZE_MAX
#endif

// What is alive and has addresses. A mapping comes before its reservation.
static Object *memories;

static Object *add_memory(const char *kind, char *address, size_t size) {
    Object *memory = make(kind);
    memory->address = address, memory->size = size, memory->next_memory = memories;
    return memories = memory;
}

// When a copy reads or writes pageable memory is left open by the documentation, so none may.
static Object *memory_at(char *address) {
    Object *it = memories;
    while (it && !(it->address <= address && address < it->address + it->size)) it = it->next_memory;
    REQUIRE(it && strcmp(it->kind, "addresses"));
    return it;
}

static int is_accessible(char *address, size_t size, int gpu) {
    for (char *end = address + size; address < end;) {
        Object *it = memory_at(address);
        if (!strcmp(it->kind, "mapping") && !(it->access >> gpu & 1)) return 0;
        if (!strcmp(it->kind, "memory") && it->gpu != gpu && !(contexts[gpu].peers >> it->gpu & 1)) return 0;
        address = it->address + it->size;
    }
    return 1;
}

static int take(const char *kind, char **address, size_t size, int protection) {
    char *start = mmap(0, size + PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(size > 0 && start != MAP_FAILED);
    *address = add_memory(kind, start + -(uintptr_t)start % PAGE, size)->address;
    return 0;
}

// A size, if the call takes one, must be the whole.
static int give_back(const char *kind, char *address, size_t size) {
    Object **place = &memories;
    while (*place && !((*place)->address == address && !strcmp((*place)->kind, kind))) place = &(*place)->next_memory;
    Object *memory = *place;
    USE(memory, kind);
    REQUIRE(!size || size == memory->size);
    memory->alive = 0, *place = memory->next_memory;
    mmap(address, memory->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    return 0;
}

int cuMemAlloc_v2(char **at, size_t size) { ENTER_CONTEXT; return take("memory", at, size, PROT_READ | PROT_WRITE); }
int cuMemFree_v2(char *at) { ENTER_CONTEXT; return give_back("memory", at, 0); }
int cuMemHostAlloc(char **at, size_t size) {
    ENTER_CONTEXT;
    take("pinned", at, size, PROT_READ | PROT_WRITE);
#ifdef RESIDENT
    memset(*at, 0, size);
#endif
    return 0;
}
int cuMemFreeHost(char *at) { ENTER_CONTEXT; return give_back("pinned", at, 0); }

static int can_be_peers(int one, int other) {
#ifdef NO_PEERS
    return 0;
#endif
    return one != other;
}
int cuDeviceCanAccessPeer(int *possible, int gpu, int peer) { ENTER; *possible = can_be_peers(gpu, peer); return 0; }
int cuCtxEnablePeerAccess(Context *peer, int flags) {
    ENTER_CONTEXT;
    REQUIRE(peer != current && !flags);
    if (!can_be_peers(GPU, peer - contexts)) return PEER_ACCESS_UNSUPPORTED;
    if (current->peers >> (peer - contexts) & 1) return PEER_ACCESS_ALREADY_ENABLED;
    current->peers |= 1 << (peer - contexts);
    return 0;
}

// It finds its way to another GPU's plain allocation, but not to a mapping that it has no access to.
int cuMemcpyAsync(char *to, char *from, size_t size, Object *stream) {
    ENTER_CONTEXT;
    for (char **end = (char *[]){to, from, 0}; *end; end++)
        if (!is_accessible(*end, size, GPU) && !strcmp(memory_at(*end)->kind, "mapping")) return INVALID_VALUE;
    return enqueue(stream, (Work){COPY, to, from, size});
}

// The log says which way the data goes.
int cuMemcpyPeerAsync(char *to, Context *destination, char *from, Context *source, size_t size, Object *stream) {
    ENTER_CONTEXT;
    REQUIRE(strcmp(memory_at(to)->kind, "pinned") && memory_at(to)->gpu == destination - contexts);
    REQUIRE(strcmp(memory_at(from)->kind, "pinned") && memory_at(from)->gpu == source - contexts);
    REQUIRE(is_accessible(to, size, destination - contexts) && is_accessible(from, size, source - contexts));
    note(is_accessible(to, size, GPU) && is_accessible(from, size, GPU) ? "(direct)" : "(staged)");
    return enqueue(stream, (Work){COPY, to, from, size});
}

static int is_last_routine_wrong;

// Only a probe's verdict is read this way, and the kernels that would give it do not run.
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size, Object *stream) {
#ifdef WRONG_RESULTS
    static uint32_t verdict = 1;
#else
    static uint32_t verdict = 0;
#endif
    static uint32_t wrong = 1;
    ENTER_CONTEXT;
    REQUIRE(is_accessible(from, size, GPU) && size == sizeof verdict);
    return enqueue(stream, (Work){COPY, to, is_last_routine_wrong ? &wrong : &verdict, size});
}

#ifndef NO_MAPPING
typedef struct { int kind, handle_types, location_kind, gpu; } Properties;
typedef struct { int location_kind, gpu, flags; } Access;

int cuMemGetAllocationGranularity(size_t *size) { ENTER; *size = PAGE; return 0; }
int cuMemAddressReserve(char **at, size_t size) {
    ENTER;
    REQUIRE(size % PAGE == 0);
    size_t reserved = size;
    for (Object *it = memories; it; it = it->next_memory) reserved += strcmp(it->kind, "addresses") ? 0 : it->size;
    return reserved > ADDRESSES ? OUT_OF_MEMORY : take("addresses", at, size, PROT_NONE);
}
int cuMemAddressFree(char *at, size_t size) {
    ENTER;
    // Nothing may be mapped there, unless the driver has refused to unmap it.
    for (Object *it = memories; it && strcmp(failed_name, "cuMemUnmap"); it = it->next_memory)
        REQUIRE(strcmp(it->kind, "mapping") || it->address < at || it->address >= at + size);
    return give_back("addresses", at, size);
}
int cuMemCreate(Object **page, size_t size, Properties *properties) {
    ENTER;
    *page = make("page");
    (*page)->gpu = properties->gpu, (*page)->size = size;
    return 0;
}
DESTROY(cuMemRelease, "page")
int cuMemMap(char *at, size_t size, size_t offset, Object *page) {
    ENTER;
    USE(page, "page");
    REQUIRE(offset == 0 && size == page->size && size % PAGE == 0 && (uintptr_t)at % PAGE == 0);
    add_memory("mapping", at, size)->gpu = page->gpu;
    return 0;
}
int cuMemUnmap(char *at, size_t size) { ENTER; return give_back("mapping", at, size); }
int cuMemSetAccess(char *at, size_t size, Access *access, size_t count) {
    ENTER;
    REQUIRE(count == 1);
    for (char *next = at; next < at + size;) {
        Object *it = memory_at(next);
        REQUIRE(!strcmp(it->kind, "mapping") && it->address == next && next + it->size <= at + size);
        if (access->gpu != it->gpu && !can_be_peers(access->gpu, it->gpu)) return INVALID_DEVICE;
        it->access |= 1 << access->gpu, next += it->size;
    }
    return mprotect(at, size, PROT_READ | PROT_WRITE);
}
#endif
