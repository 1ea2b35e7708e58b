// What the C interface refuses, and who owns what. ANABRANCH_DEVICE chooses the device.

#include <dlpack/dlpack.h>
#include <stdatomic.h>

#include "expect.h"

static anabranch_device* device;
static anabranch_stream* stream;
// Each has 64 bytes.
static anabranch_array *x, *y, *pinned;
static anabranch_kernel* add;

static const anabranch_grid GRID = {.size = sizeof GRID, .blocks = {1, 1, 1}, .threads = {4, 1, 1}};
static const anabranch_matmul_desc PRODUCT = {
    .size = sizeof PRODUCT, .element = ANABRANCH_TYPE_F32, .m = 2, .n = 2, .k = 2};
static const anabranch_conv2d_desc CONV = {
    .size = sizeof CONV, .element = ANABRANCH_TYPE_F32, .input = {1, 1, 2, 2}, .filter = {1, 1, 1, 1}};
static const char ADD[] =
    "extern \"C\" __global__ void add(const int* x, int* y) { y[threadIdx.x] += x[threadIdx.x]; }";

static anabranch_view part(const anabranch_array* array, size_t offset, size_t bytes) {
  return (anabranch_view){array, offset, bytes};
}

static anabranch_status launch(const anabranch_stream* on, anabranch_view from, anabranch_view to) {
  const anabranch_argument arguments[] = {anabranch_reads(from), anabranch_writes(to)};
  return anabranch_launch(on, add, &GRID, arguments, 2);
}

static void count(void* counter) { ++*(atomic_int*)counter; }

static int do_nothing(void* user, const anabranch_lent* lent, void* const* pointers) {
  return (void)user, (void)lent, (void)pointers, 0;
}

static int synchronize(void* user, const anabranch_stream* on) { return (void)user, anabranch_stream_synchronize(on); }

static int give_up(void* user, const anabranch_stream* on) { return (void)user, (void)on, 42; }

#define NULL_FAILS(call) FAILS(call, INVALID_ARGUMENT, "null")

static void null_is_refused(void) {
  const anabranch_view none = anabranch_all(NULL), all = anabranch_all(x);
  anabranch_array* array = x;
  anabranch_stream* other = NULL;
  anabranch_mapping* mapping = NULL;
  anabranch_kernel* kernel = NULL;
  anabranch_graph* graph = NULL;
  DLManagedTensorVersioned* tensor = NULL;
  void* pointer = NULL;
  char bytes[64] = {0};

  NULL_FAILS(anabranch_alloc(NULL, 1, &array));
  EXPECT(array == NULL);
  NULL_FAILS(anabranch_alloc(stream, 1, NULL));
  NULL_FAILS(anabranch_alloc_pinned(NULL, 1, &array));
  NULL_FAILS(anabranch_array_set_name(NULL, "x"));
  NULL_FAILS(anabranch_array_set_name(x, NULL));
  NULL_FAILS(anabranch_device_open(NULL, NULL));
  NULL_FAILS(anabranch_device_get_info(device, NULL));
  NULL_FAILS(anabranch_device_get_counters(NULL, NULL));
  NULL_FAILS(anabranch_device_synchronize(NULL));
  NULL_FAILS(anabranch_device_wait_for_deleters(NULL));
  NULL_FAILS(anabranch_device_trim(NULL));
  NULL_FAILS(anabranch_stream_open(NULL, 0, &other));
  NULL_FAILS(anabranch_stream_borrow(NULL, NULL, &other));
  NULL_FAILS(anabranch_stream_fork(NULL, &other));
  NULL_FAILS(anabranch_stream_synchronize(NULL));
  NULL_FAILS(anabranch_stream_is_idle(stream, NULL));
  NULL_FAILS(anabranch_stream_wait_for(stream, NULL));
  NULL_FAILS(anabranch_stream_set_name(stream, NULL));
  NULL_FAILS(anabranch_stream_set_auto_graphs(NULL, true));
  NULL_FAILS(anabranch_stream_stall(stream, NULL));
  NULL_FAILS(anabranch_copy(stream, none, all));
  NULL_FAILS(anabranch_copy(stream, all, none));
  NULL_FAILS(anabranch_upload(stream, NULL, 64, all));
  NULL_FAILS(anabranch_upload(NULL, bytes, 64, all));
  NULL_FAILS(anabranch_download(stream, all, NULL, 64));
  NULL_FAILS(anabranch_fill(stream, all, NULL, 1));
  NULL_FAILS(anabranch_map(NULL, ANABRANCH_ACCESS_READ, &pointer, &mapping));
  NULL_FAILS(anabranch_map(pinned, ANABRANCH_ACCESS_READ, NULL, &mapping));
  NULL_FAILS(anabranch_kernel_load(device, NULL, &kernel));
  NULL_FAILS(anabranch_launch(stream, NULL, &GRID, NULL, 0));
  NULL_FAILS(anabranch_launch(stream, add, NULL, NULL, 0));
  NULL_FAILS(anabranch_launch(stream, add, &GRID, NULL, 2));
  NULL_FAILS(launch(stream, none, all));
  NULL_FAILS(anabranch_foreign(stream, "name", NULL, 0, NULL, NULL));
  NULL_FAILS(anabranch_foreign(stream, NULL, NULL, 0, do_nothing, NULL));
  NULL_FAILS(anabranch_lent_handle(NULL, ANABRANCH_HANDLE_STREAM, &pointer));
  NULL_FAILS(anabranch_lent_scratch(NULL, 1, &pointer));
  NULL_FAILS(anabranch_matmul(stream, NULL, 1, all, all, 0, all, NULL));
  NULL_FAILS(anabranch_matmul(stream, &PRODUCT, 1, all, none, 0, anabranch_all(y), NULL));
  NULL_FAILS(anabranch_conv2d(stream, NULL, all, all, all, NULL));
  NULL_FAILS(anabranch_conv2d_output_shape(&CONV, NULL));
  NULL_FAILS(anabranch_conv2d_backward_data(stream, &CONV, all, all, none));
  NULL_FAILS(anabranch_conv2d_backward_filter(stream, &CONV, all, all, none));
  NULL_FAILS(anabranch_conv2d_backward_bias(stream, &CONV, all, none));
  NULL_FAILS(anabranch_prepare_matmul(NULL, &PRODUCT, 1, 0, 0));
  NULL_FAILS(anabranch_prepare_conv2d(device, NULL, 0));
  NULL_FAILS(anabranch_capture(device, 0, NULL, NULL, &graph));
  NULL_FAILS(anabranch_replay(stream, NULL));
  NULL_FAILS(anabranch_profiler_start(device, NULL));
  NULL_FAILS(anabranch_profiler_table(NULL, NULL));
  NULL_FAILS(anabranch_profiler_write_trace(NULL, "trace.json"));
  NULL_FAILS(anabranch_range_start(device, "name", NULL));
  NULL_FAILS(anabranch_dlpack_import(stream, NULL, &array));
  NULL_FAILS(anabranch_dlpack_import_legacy(stream, NULL, &array));
  NULL_FAILS(anabranch_dlpack_export(stream, all, ANABRANCH_ACCESS_READ, ANABRANCH_TYPE_F32, NULL, 1, &tensor));
  NULL_FAILS(anabranch_dlpack_export_legacy(stream, all, ANABRANCH_TYPE_F32, NULL, 0, NULL));

  OK(anabranch_upload(stream, NULL, 0, part(x, 64, 0)));
  OK(anabranch_device_free(NULL) | anabranch_stream_free(NULL) | anabranch_array_free(NULL) |
     anabranch_gate_free(NULL) | anabranch_mapping_free(NULL) | anabranch_kernel_free(NULL) |
     anabranch_graph_free(NULL) | anabranch_profiler_free(NULL) | anabranch_range_free(NULL));
}

static void a_write_overlaps_no_other_operand(void) {
  for (size_t at = 0; at <= 48; at += 4) {
    const anabranch_view from = part(x, 24, 16), to = part(x, at, 16), apart = part(y, 0, 16);
    const anabranch_status wanted = at > 8 && at < 40 ? ANABRANCH_ERROR_OVERLAP : ANABRANCH_OK;
    const anabranch_argument both[] = {anabranch_writes(from), anabranch_writes(to)};
    const anabranch_epilogue epilogue = {.size = sizeof epilogue, .residual = from};
    EXPECT(anabranch_copy(stream, from, to) == wanted);
    EXPECT(launch(stream, from, to) == wanted);
    EXPECT(anabranch_foreign(stream, "both", both, 2, do_nothing, NULL) == wanted);
    EXPECT(anabranch_matmul(stream, &PRODUCT, 1, apart, from, 0, to, NULL) == wanted);
    EXPECT(anabranch_matmul(stream, &PRODUCT, 1, apart, apart, 0, to, &epilogue) == wanted);
    EXPECT(anabranch_conv2d(stream, &CONV, from, part(y, 0, 4), to, NULL) == wanted);
    EXPECT(anabranch_conv2d_backward_data(stream, &CONV, from, part(y, 0, 4), to) == wanted);
  }
  FAILS(anabranch_conv2d_backward_filter(stream, &CONV, part(y, 0, 16), part(x, 0, 16), part(x, 12, 4)), OVERLAP, "dw");
  FAILS(anabranch_conv2d_backward_bias(stream, &CONV, part(x, 0, 16), part(x, 12, 4)), OVERLAP, "db");
  FAILS(launch(stream, part(x, 0, 16), part(x, 8, 16)), OVERLAP,
        "argument 1 is written, but overlaps argument 0: bytes 8..24 and 0..16");
}

static void bad_values_are_named(void) {
  const anabranch_view all = anabranch_all(x), small = part(y, 0, 16);
  anabranch_array* array = NULL;
  anabranch_stream* other = NULL;
  anabranch_kernel* kernel = NULL;
  anabranch_device* second = NULL;
  char bytes[64] = {0};

  FAILS(anabranch_copy(stream, part(x, 60, 16), small), INVALID_ARGUMENT, "16 bytes at offset 60");
  FAILS(anabranch_copy(stream, part(x, SIZE_MAX, 16), small), INVALID_ARGUMENT, "only 64");
  FAILS(anabranch_copy(stream, all, small), INVALID_ARGUMENT, "the source has 64 bytes, but the destination has 16");
  FAILS(anabranch_download(stream, all, bytes, 63), INVALID_ARGUMENT, "63");
  FAILS(anabranch_fill(stream, all, bytes, 3), INVALID_ARGUMENT, "whole elements of 3");
  FAILS(anabranch_fill(stream, all, bytes, 0), INVALID_ARGUMENT, "whole elements of 0");
  FAILS(anabranch_alloc(stream, SIZE_MAX, &array), INVALID_ARGUMENT, "overflows");
  FAILS(anabranch_alloc(stream, (size_t)1 << 50, &array), OUT_OF_MEMORY, "requested");
  FAILS(anabranch_stream_open(device, 9, &other), INVALID_ARGUMENT, "9 is no kind");
  FAILS(anabranch_stream_set_name(stream, "\xff"), INVALID_ARGUMENT, "UTF-8");
  FAILS(anabranch_matmul(stream, &PRODUCT, 1, part(x, 2, 16), part(x, 0, 16), 0, small, NULL), INVALID_ARGUMENT,
        "offset 2");

  anabranch_matmul_desc product = PRODUCT;
  product.element = ANABRANCH_TYPE(kDLInt, 32);
  FAILS(anabranch_matmul(stream, &product, 1, all, all, 0, small, NULL), INVALID_ARGUMENT, "int32");
  product.flags = 16;
  FAILS(anabranch_matmul(stream, &product, 1, all, all, 0, small, NULL), INVALID_ARGUMENT, "0x10");
  FAILS(anabranch_prepare_matmul(device, &PRODUCT, 1, 0, ANABRANCH_PREPARE_BACKWARD_DATA), INVALID_ARGUMENT, "0x10");
  const uint32_t gradient = ANABRANCH_PREPARE_BACKWARD_DATA;
  FAILS(anabranch_prepare_conv2d(device, &CONV, gradient | ANABRANCH_PREPARE_BIAS), INVALID_ARGUMENT, "epilogue");
  FAILS(anabranch_prepare_conv2d(device, &CONV, gradient | gradient << 1), INVALID_ARGUMENT, "both gradients");

  const anabranch_argument arguments[] = {anabranch_reads(all), anabranch_value(bytes, 4), {0}};
  FAILS(anabranch_launch(stream, add, &GRID, arguments, 2), INVALID_ARGUMENT, "[8, 4]");
  FAILS(anabranch_launch(stream, add, &GRID, arguments, 3), INVALID_ARGUMENT, "argument 2 is of the unknown kind 0");
  FAILS(anabranch_launch(stream, add, &GRID, arguments, SIZE_MAX), INVALID_ARGUMENT, "over 4096");
  FAILS(anabranch_foreign(stream, "name", arguments, 2, do_nothing, NULL), INVALID_ARGUMENT, "not a view");

  anabranch_kernel_desc code = {.size = sizeof code, .name = "add"};
  FAILS(anabranch_kernel_load(device, &code, &kernel), INVALID_ARGUMENT, "no code");
  code.source = "nonsense";
  FAILS(anabranch_kernel_load(device, &code, &kernel), COMPILE, "does not compile");

  anabranch_config config = {.size = sizeof config, .device = "abacus"};
  FAILS(anabranch_device_open(&config, &second), INVALID_ARGUMENT, "abacus");
  config.device = "cuda:999";
  FAILS(anabranch_device_open(&config, &second), UNAVAILABLE, "cuda:999");
}

static void a_message_names_the_callers_line_once(void) {
  const int line = __LINE__ + 1;
  FAILS(ANABRANCH_HERE(ANABRANCH_HERE(anabranch_stream_synchronize(NULL))), INVALID_ARGUMENT, __FILE__);
  char* rest = NULL;
  EXPECT(strtol(anabranch_error_message() + sizeof __FILE__, &rest, 10) == line);
  EXPECT(strcmp(rest, ": anabranch_stream_synchronize: the stream is null") == 0);
}

static void another_devices_objects_are_refused(void) {
  anabranch_device* second = NULL;
  anabranch_stream* other = NULL;
  anabranch_array *theirs = NULL, *large = NULL;
  const anabranch_config config = {.size = sizeof config, .device = "cpu", .memory_limit = 4 << 20};
  OK(anabranch_device_open(&config, &second));
  OK(anabranch_stream_open(second, ANABRANCH_STREAM_NEW, &other));
  // Its stream keeps the device open.
  OK(anabranch_device_free(second));
  OK(anabranch_alloc(other, 32, &theirs));
  FAILS(anabranch_alloc(other, 8 << 20, &large), OUT_OF_MEMORY, "limit 4194304");
  FAILS(anabranch_fill(other, anabranch_all(x), "", 1), WRONG_DEVICE, "array");
  FAILS(launch(stream, part(theirs, 0, 16), part(x, 0, 16)), WRONG_DEVICE, "array");
  FAILS(launch(other, part(theirs, 0, 16), part(theirs, 16, 16)), WRONG_DEVICE, "kernel");
  OK(anabranch_copy(stream, anabranch_all(theirs), part(x, 0, 32)));
  OK(anabranch_stream_free(other) | anabranch_array_free(theirs));
}

static void structs_may_be_older_or_newer(void) {
  // On the heap, so that AddressSanitizer sees a byte too many.
  const size_t old_size = offsetof(anabranch_matmul_desc, batch);
  void* older = malloc(old_size);
  memcpy(older, &PRODUCT, old_size);
  memcpy(older, &old_size, sizeof old_size);
  const anabranch_view a = part(x, 0, 16), c = part(y, 0, 16);
  OK(anabranch_matmul(stream, older, 1, a, a, 0, c, NULL));
  memset(older, 0, sizeof old_size);
  FAILS(anabranch_matmul(stream, older, 1, a, a, 0, c, NULL), INVALID_ARGUMENT, "sizeof(anabranch_matmul_desc)");
  free(older);

  struct {
    anabranch_matmul_desc known;
    size_t further;
  } newer = {PRODUCT, 0};
  newer.known.size = sizeof newer;
  OK(anabranch_matmul(stream, &newer.known, 1, a, a, 0, c, NULL));
  newer.further = 1;
  FAILS(anabranch_matmul(stream, &newer.known, 1, a, a, 0, c, NULL), UNSUPPORTED, "this version does not have");

  struct {
    anabranch_counters known;
    size_t further;
  } counters = {{.size = offsetof(anabranch_counters, replayed), .replayed = 77}, 77};
  OK(anabranch_device_get_counters(device, &counters.known));
  EXPECT(counters.known.operations > 0 && counters.known.replayed == 77);
  counters.known.size = sizeof counters;
  OK(anabranch_device_get_counters(device, &counters.known));
  EXPECT(counters.known.size == sizeof counters && counters.known.live_bytes >= 512 && counters.further == 0);
}

static void a_mapping_excludes_what_conflicts(void) {
  anabranch_mapping *first = NULL, *second = NULL, *third = NULL;
  void* data = NULL;
  FAILS(anabranch_map(x, ANABRANCH_ACCESS_READ, &data, &first), INVALID_ARGUMENT, "not pinned");
  OK(anabranch_fill(stream, anabranch_all(pinned), "z", 1));
  OK(anabranch_map(pinned, ANABRANCH_ACCESS_READ, &data, &first));
  OK(anabranch_map(pinned, ANABRANCH_ACCESS_READ, &data, &second));
  OK(anabranch_mapping_free(second));
  FAILS(anabranch_map(pinned, ANABRANCH_ACCESS_WRITE, &data, &third), IN_USE, "mapped already");
  FAILS(anabranch_copy(stream, anabranch_all(x), anabranch_all(pinned)), IN_USE, "pinned");
  OK(anabranch_copy(stream, anabranch_all(pinned), anabranch_all(x)));
  OK(anabranch_mapping_free(first));

  OK(anabranch_map(pinned, ANABRANCH_ACCESS_WRITE, &data, &first));
  void* again = NULL;
  FAILS(anabranch_map(pinned, ANABRANCH_ACCESS_READ, &again, &second), IN_USE, "mapped already");
  FAILS(anabranch_copy(stream, anabranch_all(pinned), anabranch_all(x)), IN_USE, "pinned");
  // The mapping keeps the memory.
  OK(anabranch_array_free(pinned));
  EXPECT(((char*)data)[63] == 'z');
  OK(anabranch_mapping_free(first));
  OK(anabranch_alloc_pinned(device, 64, &pinned));
}

static void a_callbacks_failure_is_reported(void) {
  anabranch_graph* graph = NULL;
  FAILS(anabranch_capture(device, 0, synchronize, NULL, &graph), CALLBACK,
        "returned 9 after anabranch_stream_synchronize");
  FAILS(anabranch_capture(device, 0, give_up, NULL, &graph), CALLBACK, "returned 42");
  EXPECT(graph == NULL && strstr(anabranch_error_message(), "after") == NULL);
}

static void delete_tensor(DLManagedTensorVersioned* tensor) { count(tensor->manager_ctx); }

static void foreign_memory_is_given_back_once(void) {
  anabranch_device* cpu = NULL;
  anabranch_stream* on = NULL;
  anabranch_array* array = NULL;
  const anabranch_config config = {.size = sizeof config, .device = "cpu"};
  OK(anabranch_device_open(&config, &cpu));
  OK(anabranch_stream_open(cpu, ANABRANCH_STREAM_COMPUTE, &on));

  atomic_int deleted = 0;
  short values[7] = {0, 1, 2, 3, 4, 5, 6}, found[6] = {0};
  int64_t shape[] = {2, 3}, strides[] = {1, 2};
  DLManagedTensorVersioned tensor = {
      .version = {1, 99},
      .manager_ctx = &deleted,
      .deleter = delete_tensor,
      .flags = DLPACK_FLAG_BITMASK_READ_ONLY,
      .dl_tensor = {values, {kDLCPU, 0}, 2, {kDLInt, 16, 1}, shape, strides, sizeof(short)},
  };
  FAILS(anabranch_dlpack_import(on, &tensor, &array), INVALID_ARGUMENT, "strides [1, 2], not [3, 1]");
  tensor.dl_tensor.strides = NULL;
  NULL_FAILS(anabranch_dlpack_import(on, &tensor, NULL));
  NULL_FAILS(anabranch_dlpack_import(NULL, &tensor, &array));
  NULL_FAILS(anabranch_wrap(on, values, 2, count, &deleted, NULL));
  EXPECT(deleted == 4);

  OK(anabranch_dlpack_import(on, &tensor, &array));
  const anabranch_view all = anabranch_all(array);
  OK(anabranch_download(on, all, found, sizeof found));
  EXPECT(memcmp(found, values + 1, sizeof found) == 0);
  DLManagedTensorVersioned* exported = NULL;
  const size_t sizes[] = {3, 4};
  const anabranch_type bytes = ANABRANCH_TYPE(kDLBool, 8);
  FAILS(anabranch_fill(on, all, "", 1), READ_ONLY, "read-only");
  FAILS(anabranch_dlpack_export(on, all, ANABRANCH_ACCESS_WRITE, bytes, sizes, 2, &exported), READ_ONLY, "read-only");
  FAILS(anabranch_dlpack_export(on, all, ANABRANCH_ACCESS_READ, bytes, sizes, 1, &exported), INVALID_ARGUMENT,
        "there are 12");
  OK(anabranch_dlpack_export(on, all, ANABRANCH_ACCESS_READ, bytes, sizes, 2, &exported));
  OK(anabranch_array_free(array));

  const DLTensor* seen = &exported->dl_tensor;
  EXPECT(exported->version.major == 1 && exported->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
  EXPECT(seen->data == values + 1 && seen->byte_offset == 0 && seen->device.device_type == kDLCPU);
  EXPECT(seen->dtype.code == kDLBool && seen->dtype.bits == 8 && seen->dtype.lanes == 1);
  EXPECT(seen->ndim == 2 && seen->shape[0] == 3 && seen->shape[1] == 4 && seen->strides[0] == 4 &&
         seen->strides[1] == 1);
  EXPECT(deleted == 4);
  exported->deleter(exported);

  OK(anabranch_wrap(on, found, sizeof found, count, &deleted, &array));
  OK(anabranch_fill(on, anabranch_all(array), &values[6], sizeof(short)));
  OK(anabranch_array_free(array));
  OK(anabranch_device_wait_for_deleters(cpu));
  EXPECT(deleted == 6 && found[5] == 6);
  OK(anabranch_stream_free(on) | anabranch_device_free(cpu));
}

int main(void) {
  const anabranch_kernel_desc code = {.size = sizeof code, .name = "add", .source = ADD};
  OK(anabranch_device_open(NULL, &device));
  OK(anabranch_stream_open(device, ANABRANCH_STREAM_COMPUTE, &stream));
  OK(anabranch_kernel_load(device, &code, &add));
  OK(anabranch_alloc(stream, 64, &x) | anabranch_alloc(stream, 64, &y) | anabranch_alloc_pinned(device, 64, &pinned));

  null_is_refused();
  a_write_overlaps_no_other_operand();
  bad_values_are_named();
  a_message_names_the_callers_line_once();
  another_devices_objects_are_refused();
  structs_may_be_older_or_newer();
  a_mapping_excludes_what_conflicts();
  a_callbacks_failure_is_reported();
  foreign_memory_is_given_back_once();

  OK(anabranch_device_synchronize(device));
  OK(anabranch_device_free(device) | anabranch_stream_free(stream) | anabranch_kernel_free(add));
  OK(anabranch_array_free(x) | anabranch_array_free(y) | anabranch_array_free(pinned));
  return 0;
}
