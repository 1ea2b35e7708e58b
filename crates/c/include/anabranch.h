// Anabranch: streams that cannot race, on CUDA 12, CUDA 13 or the CPU.
//
// Each operation says what it reads and writes. The result is that of running the operations in the order
// in which they were issued, on any number of streams, eagerly or as a graph.
//
// - A call returns ANABRANCH_OK, or an error that anabranch_error_message describes.
// - Null pointers are refused unless a comment allows them. Other pointers must be valid, and text is UTF-8.
// - A new handle is stored through the last parameter, and is null after a failure. Handles may be freed in
//   any order, even while their work runs, and freeing null does nothing.
// - Any threads may share a const handle.
// - A struct with a `size` field can grow. Zero it, and set `size` to its sizeof. Zero is each field's default.
// - Sizes and offsets of memory are in bytes.

#pragma once

// Generated from crates/c/src by `UPDATE_HEADER=1 scripts/check-c`.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Makes a call, and puts this file and line into its message if it fails, and into traces and reports.
#define ANABRANCH_HERE(call) anabranch_locate((anabranch_set_place(__FILE__, __LINE__), (call)), __FILE__, __LINE__)

// The anabranch_type of DLPack's type code with this many bits.
#define ANABRANCH_TYPE(code, bits) ((uint32_t)(code) | (uint32_t)(bits) << 8 | (uint32_t)1 << 16)

// Images and filters have their channels last in memory, which is faster.
#define ANABRANCH_CONV_NHWC 1

// A GPU may round F32 inputs to TF32.
#define ANABRANCH_CONV_TF32 2

// `a` is stored as k × m.
#define ANABRANCH_MATMUL_TRANSPOSE_A 1

// `b` is stored as n × k, as a dense layer's weights usually are.
#define ANABRANCH_MATMUL_TRANSPOSE_B 2

// A GPU may round F32 inputs to TF32, which is much faster.
#define ANABRANCH_MATMUL_TF32 4

// `strides` counts. Otherwise a batch's matrices follow one another.
#define ANABRANCH_MATMUL_STRIDED 8

// The call's epilogue has a bias.
#define ANABRANCH_PREPARE_BIAS 1

// It has a residual.
#define ANABRANCH_PREPARE_RESIDUAL 2

// It ends with ReLU.
#define ANABRANCH_PREPARE_RELU 4

// It ends with GELU.
#define ANABRANCH_PREPARE_GELU 8

// The call is anabranch_conv2d_backward_data.
#define ANABRANCH_PREPARE_BACKWARD_DATA 16

// The call is anabranch_conv2d_backward_filter.
#define ANABRANCH_PREPARE_BACKWARD_FILTER 32

// Each node follows the one before it, whatever they read and write.
#define ANABRANCH_CAPTURE_IN_ORDER 1

// Defined by dlpack.h, for versions before 1.
typedef struct DLManagedTensor DLManagedTensor;

// Defined by dlpack.h.
typedef struct DLManagedTensorVersioned DLManagedTensorVersioned;

// Bytes in device or pinned memory, usable on any of the device's streams.
typedef struct anabranch_array anabranch_array;

// A GPU or the CPU, with its streams and memory pools.
typedef struct anabranch_device anabranch_device;

// Holds a stream still.
typedef struct anabranch_gate anabranch_gate;

// Recorded work, which keeps alive all the arrays that it touches.
typedef struct anabranch_graph anabranch_graph;

// A kernel that is loaded on one device.
typedef struct anabranch_kernel anabranch_kernel;

// What foreign code may use until it returns, on its own thread.
typedef struct anabranch_lent anabranch_lent;

// The host's use of a pinned array.
typedef struct anabranch_mapping anabranch_mapping;

// Times a device's operations until its table or trace is first asked for.
typedef struct anabranch_profiler anabranch_profiler;

// A name for a stretch of one thread's work.
typedef struct anabranch_range anabranch_range;

// A queue of operations. Each waits, on the device, for the earlier operations of any stream that wrote
// what it uses or read what it writes.
typedef struct anabranch_stream anabranch_stream;

// ANABRANCH_MISTAKE_NONE or another ANABRANCH_MISTAKE. Later versions may add more.
typedef int32_t anabranch_mistake;

// ANABRANCH_OK or an ANABRANCH_ERROR. Later versions may add errors.
typedef int32_t anabranch_status;

// Settings that replace those of the ANABRANCH_ environment variables.
typedef struct anabranch_config {
  size_t size;
  // "auto", "cpu" or "cuda:N".
  const char *device;
  // The most that the pool of device memory may hold.
  size_t memory_limit;
  // The same for pinned memory.
  size_t pinned_limit;
} anabranch_config;

// The hardware behind a device.
typedef struct anabranch_device_info {
  size_t size;
  // The maker's name for it, which lasts as long as the handle.
  const char *name;
  // Its total memory.
  size_t memory;
  // The GPU's number for cudaSetDevice, or -1 for the CPU.
  int32_t gpu;
  // Such as 90 for 9.0.
  uint32_t compute_capability;
} anabranch_device_info;

// What a device has done since it was opened.
typedef struct anabranch_counters {
  size_t size;
  // Operations issued.
  uint64_t operations;
  // Those that ran in automatic graphs.
  uint64_t replayed;
  // Times that a stream waited for another.
  uint64_t waits;
  // Times that the host waited for work that it did not know to have finished.
  uint64_t host_waits;
  // The device memory that arrays and graphs hold now.
  size_t live_bytes;
  // That and the cached memory.
  size_t reserved_bytes;
  // The host's time in finding plans for new shapes.
  uint64_t planning_nanoseconds;
  // The host's time in building graphs, both automatic and captured.
  uint64_t graph_building_nanoseconds;
} anabranch_counters;

// An ANABRANCH_STREAM constant.
typedef uint32_t anabranch_stream_kind;

// A range of an array, which is checked where it is used. Work on disjoint ranges is independent. This
// struct will never grow.
typedef struct anabranch_view {
  const struct anabranch_array *array;
  size_t offset;
  size_t bytes;
} anabranch_view;

// An ANABRANCH_ACCESS constant.
typedef uint32_t anabranch_access;

// Made by anabranch_reads, anabranch_writes, anabranch_in_place or anabranch_value. This struct will never grow.
typedef struct anabranch_argument {
  size_t kind;
  struct anabranch_view view;
  const void *value;
  size_t value_bytes;
} anabranch_argument;

// A kernel's code. A GPU prefers `function`. The CPU runs `source` or `ptx`, and checks each access.
typedef struct anabranch_kernel_desc {
  size_t size;
  // That of an extern "C" function, or in `source` a C++ name with `<` or `::`. With `function`, it is
  // only what messages and traces show.
  const char *name;
  // CUDA C++, which NVRTC compiles. The result is cached on disk.
  const char *source;
  // PTX, in place of `source`.
  const char *ptx;
  // A CUfunction of this GPU's primary context, which stays loaded until the device has closed.
  // cudaGetFuncBySymbol gives that of a __global__ function.
  void *function;
  // Options for NVRTC, such as "-DWIDTH=4".
  const char *const *options;
  size_t option_count;
} anabranch_kernel_desc;

// The shape of a launch, along x, y and z. All six counts must be set, and no blocks launch nothing.
typedef struct anabranch_grid {
  size_t size;
  size_t blocks[3];
  size_t threads[3];
  // Dynamic shared memory for each block.
  size_t shared_bytes;
} anabranch_grid;

// An ANABRANCH_HANDLE constant.
typedef uint32_t anabranch_handle_kind;

// An element type: DLPack's code, bits << 8 and lanes << 16. ANABRANCH_TYPE makes those that have no name.
typedef uint32_t anabranch_type;

// The shape of a 2-D convolution, which does not flip its filter. Pairs are vertical, then horizontal.
typedef struct anabranch_conv2d_desc {
  size_t size;
  // F32, F16 or BF16.
  anabranch_type element;
  // ANABRANCH_CONV flags.
  uint32_t flags;
  // Batch, channels, rows and columns, whatever the order in memory.
  size_t input[4];
  // Output channels, input channels of a group, rows and columns.
  size_t filter[4];
  size_t padding[2];
  // 0 means 1, here and below.
  size_t stride[2];
  size_t dilation[2];
  size_t groups;
} anabranch_conv2d_desc;

// An ANABRANCH_ACTIVATION constant.
typedef size_t anabranch_activation;

// What a product or convolution does to its result: activation(result + residual + bias). A view that is all
// zeros is left out.
typedef struct anabranch_epilogue {
  size_t size;
  // One value for each column of a product, or each output channel of a convolution.
  struct anabranch_view bias;
  // Laid out like the result.
  struct anabranch_view residual;
  anabranch_activation activation;
} anabranch_epilogue;

// The shape of a product of row-major matrices: `c` is m × n, `a` is m × k and `b` is k × n. Views must have
// exactly the size that this implies, or at least that with leading dimensions or strides.
typedef struct anabranch_matmul_desc {
  size_t size;
  // F32, F16 or BF16.
  anabranch_type element;
  // ANABRANCH_MATMUL flags.
  uint32_t flags;
  size_t m;
  size_t n;
  size_t k;
  // The number of products. 0 means 1.
  size_t batch;
  // The distance in elements between the stored rows of `a`, `b` and `c`. 0 means dense.
  size_t leading[3];
  // The distance in elements between the matrices of a batch. 0 shares one `a` or `b`.
  size_t strides[3];
} anabranch_matmul_desc;

#define ANABRANCH_OK 0

// A pointer is null, or a range, size, shape or setting makes no sense.
#define ANABRANCH_ERROR_INVALID_ARGUMENT 1

// An operand that is written overlaps another.
#define ANABRANCH_ERROR_OVERLAP 2

// An array, kernel, graph or tensor belongs to another device.
#define ANABRANCH_ERROR_WRONG_DEVICE 3

// The array was imported from a read-only tensor.
#define ANABRANCH_ERROR_READ_ONLY 4

// The array is mapped or exported.
#define ANABRANCH_ERROR_IN_USE 5

// A pool is out of memory. The device still works.
#define ANABRANCH_ERROR_OUT_OF_MEMORY 6

// The GPU, or one of NVIDIA's libraries, is missing or too old.
#define ANABRANCH_ERROR_UNAVAILABLE 7

// This device or this version cannot do that.
#define ANABRANCH_ERROR_UNSUPPORTED 8

// The call cannot be made in a capture.
#define ANABRANCH_ERROR_IN_CAPTURE 9

// A kernel does not compile. The message has the log.
#define ANABRANCH_ERROR_COMPILE 10

// A kernel was caught in a mistake, which ends all work on its device.
#define ANABRANCH_ERROR_KERNEL 11

// The driver or one of NVIDIA's libraries reported an error.
#define ANABRANCH_ERROR_DRIVER 12

// The operating system refused a request.
#define ANABRANCH_ERROR_SYSTEM 13

// The caller's own function returned a failure.
#define ANABRANCH_ERROR_CALLBACK 14

// A bug in Anabranch.
#define ANABRANCH_ERROR_INTERNAL 15

// The failure was not a kernel's mistake.
#define ANABRANCH_MISTAKE_NONE 0

// A kernel went outside an operand or a variable.
#define ANABRANCH_MISTAKE_OUT_OF_BOUNDS 1

// A kernel wrote memory that it may only read.
#define ANABRANCH_MISTAKE_READ_ONLY 2

// A kernel used an address that is no multiple of the size of the access.
#define ANABRANCH_MISTAKE_MISALIGNED 3

// Not all the threads reached a barrier, shuffle or vote.
#define ANABRANCH_MISTAKE_BARRIER 4

// An assert failed, or a kernel ran a trap.
#define ANABRANCH_MISTAKE_ASSERTION 5

// Two threads touched the same bytes, one of them wrote, and nothing ordered the two.
#define ANABRANCH_MISTAKE_RACE 6

// An unset value decided a branch or an address, or a result computed from one reached the host.
#define ANABRANCH_MISTAKE_UNSET 7

// A kernel made any other mistake.
#define ANABRANCH_MISTAKE_OTHER 8

// A new stream.
#define ANABRANCH_STREAM_NEW 0

// A new stream whose kernels a GPU prefers.
#define ANABRANCH_STREAM_URGENT 1

// The device's standard stream for kernels. Any stream can do any work.
#define ANABRANCH_STREAM_COMPUTE 2

// Its standard stream for copies from the host.
#define ANABRANCH_STREAM_UPLOAD 3

// Its standard stream for copies to the host.
#define ANABRANCH_STREAM_DOWNLOAD 4

#define ANABRANCH_ACCESS_READ 1

// Writing, which allows reading too.
#define ANABRANCH_ACCESS_WRITE 2

// The cudaStream_t to enqueue on.
#define ANABRANCH_HANDLE_STREAM 0

// A cublasHandle_t on that stream, with a workspace.
#define ANABRANCH_HANDLE_CUBLAS 1

// A cublasLtHandle_t.
#define ANABRANCH_HANDLE_CUBLAS_LT 2

// A cudnnHandle_t on that stream.
#define ANABRANCH_HANDLE_CUDNN 3

#define ANABRANCH_TYPE_F32 ((2 | (32 << 8)) | (1 << 16))

#define ANABRANCH_TYPE_F16 ((2 | (16 << 8)) | (1 << 16))

#define ANABRANCH_TYPE_BF16 ((4 | (16 << 8)) | (1 << 16))

#define ANABRANCH_ACTIVATION_NONE 0

#define ANABRANCH_ACTIVATION_RELU 1

// GELU, in its tanh approximation.
#define ANABRANCH_ACTIVATION_GELU 2

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The version of the library, such as "0.1.0".
const char *anabranch_version(void);

// Describes this thread's latest failure. The text is never null, and lasts until the thread's next call.
const char *anabranch_error_message(void);

// The kind of mistake behind this thread's latest failure, if that was an ANABRANCH_ERROR_KERNEL.
anabranch_mistake anabranch_error_mistake(void);

// Returns `status`. If that is this thread's latest failure, its message now starts with the file and line.
anabranch_status anabranch_locate(anabranch_status status, const char *file, int line);

// Opens a device: by default a GPU if one works, and else the CPU. `config` may be null.
anabranch_status anabranch_device_open(const struct anabranch_config *config,
                                       struct anabranch_device **device);

// The device stays open while any of its streams, arrays, kernels or graphs is left. Freeing the last of
// them waits for a GPU's work.
anabranch_status anabranch_device_free(struct anabranch_device *device);

// Fills in `info`, whose `size` the caller has set.
anabranch_status anabranch_device_get_info(const struct anabranch_device *device,
                                           struct anabranch_device_info *info);

// Fills in `counters`, whose `size` the caller has set.
anabranch_status anabranch_device_get_counters(const struct anabranch_device *device,
                                               struct anabranch_counters *counters);

// Blocks until the work issued so far on all the device's streams has finished.
anabranch_status anabranch_device_synchronize(const struct anabranch_device *device);

// Blocks until the deleters of all the wrapped and imported arrays that are gone have returned. Call this,
// without the GIL, before Python shuts down.
anabranch_status anabranch_device_wait_for_deleters(const struct anabranch_device *device);

// Gives the idle cached device memory back to the driver.
anabranch_status anabranch_device_trim(const struct anabranch_device *device);

// Gives a handle to a new or a standard stream.
anabranch_status anabranch_stream_open(const struct anabranch_device *device,
                                       anabranch_stream_kind kind,
                                       struct anabranch_stream **stream);

// Gives a handle whose operations go onto a cudaStream_t, in order with other code's work there. Null is the
// legacy default stream. A borrowed stream makes no automatic graphs.
//
// `cuda_stream` must last, and not be captured, until this handle and the tensors exported on it are gone
// and the device has been synchronized.
anabranch_status anabranch_stream_borrow(const struct anabranch_device *device,
                                         void *cuda_stream,
                                         struct anabranch_stream **stream);

// Forks an auxiliary stream, which starts after the work so far on `stream`. Freeing it makes `stream` wait
// for its work. The host waits for neither.
anabranch_status anabranch_stream_fork(const struct anabranch_stream *stream,
                                       struct anabranch_stream **auxiliary);

// Frees the handle, even if joining an auxiliary stream fails. The stream's work goes on.
anabranch_status anabranch_stream_free(struct anabranch_stream *stream);

// Blocks until the work issued so far on the stream has finished.
anabranch_status anabranch_stream_synchronize(const struct anabranch_stream *stream);

// Says whether that work has finished.
anabranch_status anabranch_stream_is_idle(const struct anabranch_stream *stream, bool *is_idle);

// Makes later work on `stream` wait for all the work so far on `other`. Arrays need no such wait.
anabranch_status anabranch_stream_wait_for(const struct anabranch_stream *stream,
                                           const struct anabranch_stream *other);

// Names the stream in traces.
anabranch_status anabranch_stream_set_name(const struct anabranch_stream *stream, const char *name);

// Says whether the stream replays the loops that it finds as graphs, which by default it does.
anabranch_status anabranch_stream_set_auto_graphs(const struct anabranch_stream *stream, bool on);

// Holds back the stream's later work until the gate is freed, so that a test can make a race certain. On a
// GPU, making a stream or loading a kernel may wait for every stream, so do those first.
anabranch_status anabranch_stream_stall(const struct anabranch_stream *stream, struct anabranch_gate **gate);

// Lets the stream go on.
anabranch_status anabranch_gate_free(struct anabranch_gate *gate);

// Makes an array from the device's pool, aligned to 256 bytes and with unspecified contents. `stream` can
// use it soonest.
anabranch_status anabranch_alloc(const struct anabranch_stream *stream,
                                 size_t bytes,
                                 struct anabranch_array **array);

// Makes an array of memory that other code has allocated, with the contents that the work so far on `stream`
// leaves. No other array may have that memory, and other code must order its own uses of it.
//
// Unless `deleter` is null, it is called once with `user`, on any thread: when the array and its work are
// gone, or if this call fails.
anabranch_status anabranch_wrap(const struct anabranch_stream *stream,
                                void *pointer,
                                size_t bytes,
                                void (*deleter)(void *user),
                                void *user,
                                struct anabranch_array **array);

// Never blocks, unless this closes the device. The memory is reused only after the work that uses it.
anabranch_status anabranch_array_free(struct anabranch_array *array);

// Names the array in traces and memory reports.
anabranch_status anabranch_array_set_name(const struct anabranch_array *array, const char *name);

// The view of a whole array, whose `bytes` is the array's size.
struct anabranch_view anabranch_all(const struct anabranch_array *array);

// Copies between two views of the same size, without blocking. One of them may be another device's.
anabranch_status anabranch_copy(const struct anabranch_stream *stream,
                                struct anabranch_view from,
                                struct anabranch_view to);

// Copies ordinary host memory to a view of the same size, and returns once that memory may be reused.
anabranch_status anabranch_upload(const struct anabranch_stream *stream,
                                  const void *from,
                                  size_t bytes,
                                  struct anabranch_view to);

// Copies a view to ordinary host memory of the same size, and blocks until it is there.
anabranch_status anabranch_download(const struct anabranch_stream *stream,
                                    struct anabranch_view from,
                                    void *to,
                                    size_t bytes);

// Repeats an element over a view, whose size must be a multiple of the element's.
anabranch_status anabranch_fill(const struct anabranch_stream *stream,
                                struct anabranch_view to,
                                const void *element,
                                size_t element_bytes);

// Makes an array in pooled, page-locked host memory. Copies to and from it never block the host, and
// kernels can use it directly.
anabranch_status anabranch_alloc_pinned(const struct anabranch_device *device,
                                        size_t bytes,
                                        struct anabranch_array **array);

// Waits for the work on a pinned array that conflicts with `access`, and stores its address in `data`. Until
// the mapping is freed, conflicting work and mappings fail with ANABRANCH_ERROR_IN_USE.
anabranch_status anabranch_map(const struct anabranch_array *array,
                               anabranch_access access,
                               void **data,
                               struct anabranch_mapping **mapping);

// Ends the mapping, after which its address must not be used.
anabranch_status anabranch_mapping_free(struct anabranch_mapping *mapping);

// A pointer to a view that is only read.
struct anabranch_argument anabranch_reads(struct anabranch_view view);

// A pointer to a view that is written, and may be read. It must overlap no other argument.
struct anabranch_argument anabranch_writes(struct anabranch_view view);

// A second pointer to just the range of a written argument, for a kernel that works in place.
struct anabranch_argument anabranch_in_place(struct anabranch_view view);

// A value, which is copied at the launch. A null pointer for a kernel is such a value too.
struct anabranch_argument anabranch_value(const void *value, size_t bytes);

// Compiles and loads the code that the device needs.
anabranch_status anabranch_kernel_load(const struct anabranch_device *device,
                                       const struct anabranch_kernel_desc *desc,
                                       struct anabranch_kernel **kernel);

anabranch_status anabranch_kernel_free(struct anabranch_kernel *kernel);

// Runs a kernel, which must touch no memory but its arguments, and write only those that say so. Their
// number and sizes are checked against the code, which for a `function` needs CUDA 12.4. Source or PTX that is
// certain to write an argument which is only read is refused.
anabranch_status anabranch_launch(const struct anabranch_stream *stream,
                                  const struct anabranch_kernel *kernel,
                                  const struct anabranch_grid *grid,
                                  const struct anabranch_argument *arguments,
                                  size_t count);

// Lets other code enqueue work on the lent stream, which is then ordered and captured like any operation.
//
// `body` runs at once, with a device pointer for each operand, and returns 0 if it succeeds. It must keep to
// the operands, must not throw, and cannot issue operations. On the CPU the call waits for its turn, `body`
// does its work on the spot, and that cannot be captured.
anabranch_status anabranch_foreign(const struct anabranch_stream *stream,
                                   const char *name,
                                   const struct anabranch_argument *operands,
                                   size_t count,
                                   int (*body)(void *user,
                                               const struct anabranch_lent *lent,
                                               void *const *pointers),
                                   void *user);

// Gives one of NVIDIA's handles, of which the CPU has none.
anabranch_status anabranch_lent_handle(const struct anabranch_lent *lent,
                                       anabranch_handle_kind kind,
                                       void **handle);

// Gives device memory, aligned to 256 bytes, for the work of this operation alone.
anabranch_status anabranch_lent_scratch(const struct anabranch_lent *lent, size_t bytes, void **pointer);

// Stores four numbers: the batch, channels, rows and columns of the output.
anabranch_status anabranch_conv2d_output_shape(const struct anabranch_conv2d_desc *desc, size_t *shape);

// Convolves input `x` with filter `w` into `y`, summing in F32. `epilogue` may be null.
anabranch_status anabranch_conv2d(const struct anabranch_stream *stream,
                                  const struct anabranch_conv2d_desc *desc,
                                  struct anabranch_view x,
                                  struct anabranch_view w,
                                  struct anabranch_view y,
                                  const struct anabranch_epilogue *epilogue);

// Overwrites `dx` with the gradient of the input.
anabranch_status anabranch_conv2d_backward_data(const struct anabranch_stream *stream,
                                                const struct anabranch_conv2d_desc *desc,
                                                struct anabranch_view dy,
                                                struct anabranch_view w,
                                                struct anabranch_view dx);

// Overwrites `dw` with the gradient of the filter.
anabranch_status anabranch_conv2d_backward_filter(const struct anabranch_stream *stream,
                                                  const struct anabranch_conv2d_desc *desc,
                                                  struct anabranch_view dy,
                                                  struct anabranch_view x,
                                                  struct anabranch_view dw);

// Overwrites `db` with the gradient of the bias.
anabranch_status anabranch_conv2d_backward_bias(const struct anabranch_stream *stream,
                                                const struct anabranch_conv2d_desc *desc,
                                                struct anabranch_view dy,
                                                struct anabranch_view db);

// c = alpha · a · b + beta · c, summed in F32. `epilogue` may be null.
anabranch_status anabranch_matmul(const struct anabranch_stream *stream,
                                  const struct anabranch_matmul_desc *desc,
                                  float alpha,
                                  struct anabranch_view a,
                                  struct anabranch_view b,
                                  float beta,
                                  struct anabranch_view c,
                                  const struct anabranch_epilogue *epilogue);

// Says where this thread's next call that returns a status is made, for traces, memory reports and the faults of
// kernels. `file` must be a string that never changes, such as __FILE__. ANABRANCH_HERE does this.
void anabranch_set_place(const char *file,
                         int line);

// Plans and tunes a call of anabranch_matmul, whose views start at multiples of 256 bytes, ahead of its first
// use. `flags` are ANABRANCH_PREPARE flags. The result is stored for later runs. A shape that is already in use
// keeps its plan. Any thread may call this, also during a capture.
anabranch_status anabranch_prepare_matmul(const struct anabranch_device *device,
                                          const struct anabranch_matmul_desc *desc,
                                          float alpha,
                                          float beta,
                                          uint32_t flags);

// The same for anabranch_conv2d, or for the gradient that `flags` name.
anabranch_status anabranch_prepare_conv2d(const struct anabranch_device *device,
                                          const struct anabranch_conv2d_desc *desc,
                                          uint32_t flags);

// Records, without running it, the work that `body` issues to the stream that it is given, and to streams
// that have waited for that one. Each node depends only on what it reads and writes, and an array that is
// made and freed inside is a temporary.
//
// Work on other streams runs. If `body` issues such work, and either it conflicts with recorded work or
// nothing else is recorded, a call fails with `ANABRANCH_ERROR_IN_CAPTURE`.
//
// `body` runs at once, returns 0 if it succeeds, and must not throw. Its stream lasts until it returns.
anabranch_status anabranch_capture(const struct anabranch_device *device,
                                   uint32_t flags,
                                   int (*body)(void *user, const struct anabranch_stream *stream),
                                   void *user,
                                   struct anabranch_graph **graph);

// Runs a graph, as one operation that reads and writes all that its nodes do.
anabranch_status anabranch_replay(const struct anabranch_stream *stream, const struct anabranch_graph *graph);

anabranch_status anabranch_graph_free(struct anabranch_graph *graph);

// Starts to time the operations that any thread issues to the device.
anabranch_status anabranch_profiler_start(const struct anabranch_device *device,
                                          struct anabranch_profiler **profiler);

// Waits for the device, and gives the time of each operation as text, which lasts as long as the handle.
anabranch_status anabranch_profiler_table(struct anabranch_profiler *profiler, const char **table);

// Waits for the device, and writes a trace in Chrome's JSON format.
anabranch_status anabranch_profiler_write_trace(struct anabranch_profiler *profiler, const char *path);

anabranch_status anabranch_profiler_free(struct anabranch_profiler *profiler);

// Names, in profiles, the work that this thread issues to the device until it frees the range.
anabranch_status anabranch_range_start(const struct anabranch_device *device,
                                       const char *name,
                                       struct anabranch_range **range);

// Ends the range. On another thread than its own, this fails and frees nothing.
anabranch_status anabranch_range_free(struct anabranch_range *range);

// Makes an array of a dense, row-major tensor of any type, with no copy and no wait on the host. On a GPU,
// `stream` is the borrowed one that the producer's __dlpack__ was given. No other array may have that memory,
// unless neither is written. A read-only tensor gives an array that operations may not write.
//
// The call owns the tensor. Its deleter runs once, on any thread: when the array and its work are gone, or
// if the call fails.
anabranch_status anabranch_dlpack_import(const struct anabranch_stream *stream,
                                         struct DLManagedTensorVersioned *tensor,
                                         struct anabranch_array **array);

// Like anabranch_dlpack_import, for the older struct.
anabranch_status anabranch_dlpack_import_legacy(const struct anabranch_stream *stream,
                                                struct DLManagedTensor *tensor,
                                                struct anabranch_array **array);

// Lends a view of a device array, as a row-major tensor, to a consumer that works on `stream`. On a GPU that
// is the borrowed stream which the consumer gave to __dlpack__, and the host does not wait. On the CPU the
// call waits for the elements.
//
// Until the tensor's deleter is called, work on the array that conflicts with `access` fails with
// ANABRANCH_ERROR_IN_USE. Later work comes after the consumer's. The array may be freed meanwhile.
anabranch_status anabranch_dlpack_export(const struct anabranch_stream *stream,
                                         struct anabranch_view view,
                                         anabranch_access access,
                                         anabranch_type element,
                                         const size_t *shape,
                                         size_t dimensions,
                                         struct DLManagedTensorVersioned **tensor);

// Like anabranch_dlpack_export for writing, as the older struct, which has no read-only flag.
anabranch_status anabranch_dlpack_export_legacy(const struct anabranch_stream *stream,
                                                struct anabranch_view view,
                                                anabranch_type element,
                                                const size_t *shape,
                                                size_t dimensions,
                                                struct DLManagedTensor **tensor);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus
