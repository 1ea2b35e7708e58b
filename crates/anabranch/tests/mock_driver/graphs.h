// Graphs, whose work runs in the order in which it was captured, and the green contexts that record them.

#if VERSION >= 12040
int cuDeviceGetDevResource(int gpu, int *resource, int kind) { ENTER; REQUIRE(kind == 1); *resource = kind; return 0; }
int cuDevResourceGenerateDesc(void **description, int *resources, unsigned count) {
    ENTER;
    REQUIRE(count == 1 && *resources == 1);
    *description = contexts;
    return 0;
}
int cuGreenCtxCreate(Context **green, void *description, int gpu, unsigned flags) {
    ENTER;
    REQUIRE(description == contexts && flags == 1);
    *green = &contexts[GREEN + gpu];
    return 0;
}
int cuCtxFromGreenCtx(Context **context, Context *green) { ENTER; *context = green; return 0; }
#endif

// How often a stream of a primary context has been captured, which a wait for that context does not survive.
static long shared_captures;
long mock_shared_captures(void) { return shared_captures; }

int cuStreamBeginCapture_v2(Object *stream) {
    ENTER_CONTEXT;
    USE(stream, "stream");
    REQUIRE(!stream->link);
    stream->link = make("graph"), stream->lasts = 1, shared_captures += !stream->is_green;
    return 0;
}
int cuStreamGetCaptureInfo_v2(Object *stream, int *active, void *id, Object **graph, size_t **nodes, size_t *count) {
    ENTER_CONTEXT;
    USE(stream->link, "graph");
    *active = 1, *graph = stream->link, *nodes = &stream->link->count, *count = stream->link->count > 0;
    return 0;
}
int cuStreamUpdateCaptureDependencies(Object *stream) { ENTER_CONTEXT; USE(stream->link, "graph"); return 0; }
// A capture ends even if this fails.
int cuStreamEndCapture(Object *stream, Object **graph) {
    int status __attribute__((cleanup(leave))) = enter(__func__);
    USE(stream->link, "graph");
    stream->link->alive = !status;
    *graph = status ? 0 : stream->link;
    stream->link = 0;
    return status;
}
CREATE(cuGraphCreate, "graph")

// A node is one entry of its graph's work. Its handle is not in the ledger, since the graph owns it.
static Object *node_at(Object *graph, size_t place) {
    Object *node = malloc(sizeof *node);
    *node = (Object){.kind = "node", .alive = 1, .link = graph, .size = place};
    return node;
}
static Work *work_of(Object *node) { USE(node->link, "graph"); return &node->link->work[node->size]; }
static int add_node(Object **node, Object *graph, Object **before, size_t count, Work work) {
    USE(graph, "graph");
    REQUIRE(!count == !before);
    *node = node_at(graph, graph->count);
    append(graph, work);
    return 0;
}
static Work copy_of(Object *graph) {
    USE(graph, "graph");
    size_t bytes = graph->count * sizeof(Work);
    return (Work){GRAPH, .from = memcpy(malloc(bytes + 1), graph->work, bytes), .size = graph->count};
}
typedef struct { void *function; unsigned blocks[3], threads[3], shared; void ***values, *extra, *kernel; Context *context; } KernelNode;
static Work launch_of(KernelNode *kernel) {
    REQUIRE(kernel->blocks[0] && kernel->threads[0] && kernel->values && !kernel->extra);
    return call_of(kernel->function, kernel->values);
}
int cuGraphAddChildGraphNode(Object **node, Object *graph, Object **before, size_t count, Object *child) {
    ENTER_CONTEXT;
    return add_node(node, graph, before, count, copy_of(child));
}
int cuGraphAddKernelNode_v2(Object **node, Object *graph, Object **before, size_t count, KernelNode *kernel) {
    ENTER_CONTEXT;
    return add_node(node, graph, before, count, launch_of(kernel));
}
#if VERSION >= 12030
// A programmatic edge joins two kernels, and leaves by one of the first's two ports for that.
int cuGraphAddDependencies_v2(Object *graph, Object **from, Object **to, unsigned char (*edges)[8], size_t count) {
    ENTER_CONTEXT;
    USE(graph, "graph");
    for (size_t i = 0; i < count; i++) {
        REQUIRE(from[i]->link == graph && to[i]->link == graph && from[i]->size < to[i]->size);
        REQUIRE(work_of(from[i])->function && work_of(to[i])->function);
        REQUIRE(capability(GPU) >= 90 && edges[i][0] - 1u < 2 && !memcmp(edges[i] + 1, "\0\1\0\0\0\0", 7));
    }
    return 0;
}
#endif

enum { KERNEL_NODE, COPY_NODE, HOST_NODE = 3, CHILD_NODE };
static int type_of(Work *work) {
    return work->function ? KERNEL_NODE : work->kind == COPY ? COPY_NODE : work->kind == GRAPH ? CHILD_NODE : HOST_NODE;
}
int cuGraphGetNodes(Object *graph, Object **nodes, size_t *count) {
    ENTER;
    USE(graph, "graph");
    REQUIRE(!nodes || (*count > 0 && *count == graph->count));
    for (size_t at = 0; nodes && at < *count; at++) nodes[at] = node_at(graph, at);
    *count = graph->count;
    return 0;
}
int cuGraphNodeGetType(Object *node, int *type) { ENTER; *type = type_of(work_of(node)); return 0; }
// A kernel of a module has only a function. One of a library also has a handle that no context is tied to.
int cuGraphKernelNodeGetParams_v2(Object *node, KernelNode *kernel) {
    ENTER;
    Work *work = work_of(node);
    REQUIRE(work->function);
    *kernel = (KernelNode){work->function, {1, 1, 1}, {1, 1, 1}, .kernel = work->module ? 0 : work->function};
    kernel->context = &contexts[GREEN * work->is_green + node->link->gpu];
    return 0;
}
int cuGraphKernelNodeSetParams_v2(Object *node, KernelNode *kernel) {
    ENTER_CONTEXT;
    Work *work = work_of(node);
    REQUIRE(work->function == (kernel->function ? kernel->function : kernel->kernel));
    if (work->module || !kernel->function) work->is_green = kernel->context >= contexts + GREEN;
    return 0;
}
int cuGraphKernelNodeGetAttribute(Object *node, int attribute, unsigned *value) {
    ENTER;
    REQUIRE(work_of(node)->function && attribute == 4 && capability(GPU) >= 90);
    memset(value, 0, 12);
    return 0;
}
int cuGraphMemcpyNodeGetParams(Object *node, size_t *copy) { ENTER; *copy = work_of(node)->size; return 0; }
typedef struct { int type, reserved[3], flags[2]; Context *context; size_t copy; } CopyNode;
int cuGraphNodeSetParams(Object *node, CopyNode *parameters) {
    ENTER;
    Work *work = work_of(node);
    REQUIRE(parameters->type == COPY_NODE && type_of(work) == COPY_NODE && parameters->copy == work->size);
    work->is_green = parameters->context >= contexts + GREEN;
    return 0;
}

// The real driver takes another kernel, and launches it with the old one's attributes. It also runs a node
// of a green context, but slowly.
static void check_patch(Work *old, Work *new) {
    REQUIRE(type_of(old) == type_of(new) && old->function == new->function);
    REQUIRE(!new->is_green || type_of(new) >= HOST_NODE);
    if (old->kind != GRAPH) return;
    REQUIRE(old->size == new->size);
    for (size_t at = 0; at < old->size; at++) check_patch((Work *)old->from + at, (Work *)new->from + at);
}
// The node's graph must still be alive.
static int set_node(Object *executable, Object *node, Work work) {
    USE(executable, "executable");
    USE(node->link, "graph");
    REQUIRE(executable->link == node->link);
    check_patch(&executable->work[node->size], &work);
    executable->work[node->size] = work;
    return 0;
}
int cuGraphExecKernelNodeSetParams_v2(Object *executable, Object *node, KernelNode *kernel) {
    ENTER_CONTEXT;
    return set_node(executable, node, launch_of(kernel));
}
int cuGraphExecChildGraphNodeSetParams(Object *executable, Object *node, Object *child) {
    ENTER_CONTEXT;
    return set_node(executable, node, copy_of(child));
}
int cuGraphInstantiateWithFlags(Object **executable, Object *graph) {
    ENTER_CONTEXT;
    Work all = copy_of(graph);
    check_patch(&all, &all);
    take_slot();
    (*executable = make("executable"))->link = graph;
    (*executable)->work = all.from, (*executable)->count = graph->count;
    return 0;
}
int cuGraphLaunch(Object *executable, Object *stream) {
    ENTER_CONTEXT;
    USE_HERE(executable, "executable");
    // Later patches must not change this launch.
    return enqueue(stream, copy_of(&(Object){"graph", .alive = 1, .work = executable->work, .count = executable->count}));
}
int cuGraphExecDestroy(Object *executable) { ENTER; USE(executable, "executable"); executable->alive = 0, free_slots++; return 0; }
DESTROY(cuGraphDestroy, "graph")
