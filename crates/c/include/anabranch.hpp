// Anabranch for C++17. Constness says what an operation reads and writes, and failures are exceptions that
// name the caller's file and line. anabranch.h describes each call; `get()` gives the handles that it takes.
//
// Lengths and offsets count elements here.

#pragma once

#include <anabranch.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#ifdef __CUDACC__
#include <cuda_runtime.h>
#include <cxxabi.h>

#include <cstdlib>
#endif

// NOLINTBEGIN(bugprone-reserved-identifier): these are NVIDIA's names.
struct __half;
struct __nv_bfloat16;
// NOLINTEND(bugprone-reserved-identifier)

namespace anabranch {

// A failed call.
class Error : public std::runtime_error {
 public:
  Error(anabranch_status status, const std::string& message, anabranch_mistake mistake = ANABRANCH_MISTAKE_NONE)
      : std::runtime_error(message), status_(status), mistake_(mistake) {}

  anabranch_status status() const noexcept { return status_; }
  anabranch_mistake mistake() const noexcept { return mistake_; }

 private:
  anabranch_status status_;
  anabranch_mistake mistake_;
};

// As a default argument, the place of the call.
struct Here {
  explicit Here(const char* in = __builtin_FILE(), int at = __builtin_LINE()) noexcept : file(in), line(at) {}

  const char* file;
  int line;
};

// Throws unless a call of the C interface has succeeded.
inline void check(anabranch_status status, Here here = Here()) {
  if (status == ANABRANCH_OK) return;
  anabranch_locate(status, here.file, here.line);
  throw Error(status, anabranch_error_message(), anabranch_error_mistake());
}

// The anabranch_type of T. Specialise it for other types.
template <class T, class = void>
struct TypeOf;
template <class T>
struct TypeOf<T, std::enable_if_t<std::is_arithmetic_v<T> && sizeof(T) <= 8>> {
  static constexpr int code = std::is_same_v<T, bool>       ? 6
                              : std::is_floating_point_v<T> ? 2
                              : std::is_signed_v<T>         ? 0
                                                            : 1;
  static constexpr anabranch_type value = ANABRANCH_TYPE(code, 8 * sizeof(T));
};
template <>
struct TypeOf<__half> : std::integral_constant<anabranch_type, ANABRANCH_TYPE_F16> {};
template <>
struct TypeOf<__nv_bfloat16> : std::integral_constant<anabranch_type, ANABRANCH_TYPE_BF16> {};

template <class T>
class View;
template <class T>
class Array;
class Device;
class Stream;
class AuxStream;

namespace detail {

[[noreturn]] inline void refuse(const std::string& reason, Here here,
                                anabranch_status status = ANABRANCH_ERROR_INVALID_ARGUMENT) {
  throw Error(status, std::string(here.file) + ":" + std::to_string(here.line) + ": " + reason);
}

template <class T>
std::size_t bytes_of(std::size_t len, Here here) {
  static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= 256, "the device cannot hold this type");
  if (len > SIZE_MAX / sizeof(T)) refuse("the size of " + std::to_string(len) + " elements overflows", here);
  return len * sizeof(T);
}

// Owns a handle of the C interface.
template <class T, anabranch_status (*Free)(T*)>
class Handle {
 public:
  Handle() = default;
  // Takes over a handle.
  explicit Handle(T* raw) noexcept : raw_(raw) {}

  // Null after a move.
  T* get() const noexcept { return raw_.get(); }
  [[nodiscard]] T* release() noexcept { return raw_.release(); }

 private:
  struct Deleter {
    void operator()(T* raw) const noexcept { Free(raw); }
  };
  std::unique_ptr<T, Deleter> raw_;
};

// Calls a C function on behalf of the code at `here`.
template <class Function, class... Arguments>
void call(Here here, Function function, Arguments... arguments) {
  anabranch_set_place(here.file, here.line);
  check(function(arguments...), here);
}

// The same, for one whose last parameter is the place for its result.
template <class Result, class Function, class... Arguments>
Result ask(Here here, Function function, Arguments... arguments) {
  Result result{};
  call(here, function, arguments..., &result);
  return result;
}

template <class T>
T sized() noexcept {
  T value{};
  value.size = sizeof value;
  return value;
}

// The element type of an array or view, which is const if that can only be read.
template <class A>
using ElementOf = typename decltype(std::declval<A&>().view())::element_type;
template <class A>
using ValueOf = std::remove_const_t<ElementOf<A>>;

// The C view of an array or view, without the cost of sharing the array.
template <class T>
anabranch_view raw(const Array<T>& array) noexcept {
  return anabranch_all(array.get());
}
template <class T>
anabranch_view raw(const View<T>& view) noexcept {
  return view.get();
}

// The C view of an operand that must have elements of T, and be writable unless T is const.
template <class T, class A>
anabranch_view operand(A&& array) noexcept {
  static_assert(std::is_same_v<ValueOf<A>, std::remove_const_t<T>>, "the element types differ");
  static_assert(std::is_const_v<T> || !std::is_const_v<ElementOf<A>>, "a const array or view is written");
  return raw(array);
}

template <class T>
anabranch_argument declare(anabranch_view view) noexcept {
  return std::is_const_v<T> ? anabranch_reads(view) : anabranch_writes(view);
}

// Whether a pointer to T may point to an array of Element.
template <class Element, class T>
constexpr bool fits =
    (std::is_void_v<T> || std::is_same_v<const Element, const T>) && (std::is_const_v<T> || !std::is_const_v<Element>);

// See anabranch::in_place.
template <class T>
struct InPlace {
  anabranch_view view;
};

// No argument converts to this. A compiler that finds no `launch` for a kernel template shows its name.
struct write_the_arguments_of_a_kernel_template_after_its_name;

// What a launch takes for a parameter of type P: a value, or for a pointer an array, a view or nullptr.
template <class P>
struct Parameter {
  static_assert(std::is_trivially_copyable_v<P>, "a kernel's parameters must be trivially copyable");
  using Argument = const P&;
  static anabranch_argument bind(const P& value) noexcept { return anabranch_value(std::addressof(value), sizeof(P)); }
};
template <class T>
struct Parameter<T*> {
  struct Argument {
    template <class A, std::enable_if_t<fits<ElementOf<A>, T>, int> = 0>
    Argument(A&& array) noexcept : bound(declare<T>(raw(array))) {
      // A view of no array is null. An array that has been moved from stays an error.
      if (std::is_same_v<std::decay_t<A>, View<ElementOf<A>>> && bound.view.array == nullptr) bound = null();
    }
    template <class Element, std::enable_if_t<fits<Element, T>, int> = 0>
    Argument(InPlace<Element> same) noexcept : bound(anabranch_in_place(same.view)) {}
    Argument(std::nullptr_t) noexcept : bound(null()) {}

    anabranch_argument bound;
  };
  static anabranch_argument bind(const Argument& argument) noexcept { return argument.bound; }
  static anabranch_argument null() noexcept {
    static const void* const address = nullptr;
    return anabranch_value(static_cast<const void*>(&address), sizeof address);
  }
};

// Carries an exception across the C interface, and throws it again.
template <class Body>
struct Callback {
  Body body;
  std::exception_ptr thrown;

  template <class... Arguments>
  static int call(void* user, Arguments... arguments) noexcept {
    auto* self = static_cast<Callback*>(user);
    try {
      self->body(arguments...);
      return 0;
    } catch (...) {
      self->thrown = std::current_exception();
      return 1;
    }
  }

  void finish(anabranch_status status, Here here) const {
    if (thrown) std::rethrow_exception(thrown);
    check(status, here);
  }
};

using ArrayHandle = Handle<anabranch_array, anabranch_array_free>;
using SharedArray = std::shared_ptr<ArrayHandle>;
using KernelHandle = Handle<anabranch_kernel, anabranch_kernel_free>;

// What a device's streams share with it.
struct Shared {
  Handle<anabranch_device, anabranch_device_free> device;
  std::mutex mutex;
  // One for each __global__ function that has been launched, by the address of its host stub.
  std::unordered_map<const void*, KernelHandle> kernels;

  anabranch_device_info info(Here here) const {
    auto found = sized<anabranch_device_info>();
    check(anabranch_device_get_info(device.get(), &found), here);
    return found;
  }

  const anabranch_kernel* find(const void* function) {
    const std::lock_guard lock(mutex);
    const auto found = kernels.find(function);
    return found == kernels.end() ? nullptr : found->second.get();
  }

  const anabranch_kernel* keep(const void* function, KernelHandle kernel) {
    const std::lock_guard lock(mutex);
    return kernels.try_emplace(function, std::move(kernel)).first->second.get();
  }
};

// Only code that nvcc compiles has __global__ functions, and CUDA's runtime to look them up.
template <class... Parameters>
const anabranch_kernel* load_global(Shared& shared, void (*function)(Parameters...), Here here);

}  // namespace detail

// A number of elements, and the place where it is given.
struct Offset {
  template <class N, std::enable_if_t<std::is_integral_v<N>, int> = 0>
  Offset(N elements, Here at = Here()) noexcept : count(static_cast<std::size_t>(elements)), here(at) {}

  std::size_t count;
  Here here;
};

// A range of an array, which it keeps alive. Operations read a View<const T>, and may write a View<T>. A view of
// no array is a null pointer to a kernel.
template <class T>
class View {
 public:
  using element_type = T;

  View() = default;
  View(std::nullptr_t) noexcept {}
  // With these there are no moves, after which a view would not keep its array alive.
  View(const View&) = default;
  View& operator=(const View&) = default;
  ~View() = default;
  // A view from the C interface does not keep its array alive.
  explicit View(anabranch_view raw) noexcept : raw_(raw) {}
  template <class A, class Found = decltype(std::declval<A>().view()),
            std::enable_if_t<detail::fits<typename Found::element_type, T>, int> = 0>
  View(A&& array) noexcept : raw_(detail::raw(array)), array_(array.array_) {}

  anabranch_view get() const noexcept { return raw_; }
  View view() const noexcept { return *this; }
  std::size_t size() const noexcept { return raw_.bytes / sizeof(T); }

  View slice(std::size_t offset, std::size_t len, Here here = Here()) const {
    if (offset > size() || len > size() - offset) {
      const std::string range = std::to_string(len) + " elements at " + std::to_string(offset);
      detail::refuse(range + " are not within " + std::to_string(size()), here);
    }
    return View({raw_.array, raw_.offset + (offset * sizeof(T)), len * sizeof(T)}, array_);
  }
  // The elements from `offset` to the end.
  View operator+(Offset offset) const {
    return slice(offset.count, size() - std::min(offset.count, size()), offset.here);
  }

  // The same bytes as elements of another type.
  template <class U>
  auto cast(Here here = Here()) const {
    if (raw_.offset % alignof(U) != 0 || raw_.bytes % sizeof(U) != 0) {
      const std::string range = std::to_string(raw_.bytes) + " bytes at " + std::to_string(raw_.offset);
      detail::refuse(range + " are not whole, aligned elements of " + std::to_string(sizeof(U)), here);
    }
    return View<std::conditional_t<std::is_const_v<T>, const U, U>>(raw_, array_);
  }

 private:
  template <class>
  friend class View;
  template <class>
  friend class Array;
  View(anabranch_view raw, detail::SharedArray array) noexcept : raw_(raw), array_(std::move(array)) {}

  anabranch_view raw_{};
  detail::SharedArray array_;
};

// Elements in device memory, which are freed once the array and its views are gone. That never blocks, even
// while work uses them.
template <class T>
class Array {
 public:
  Array() = default;
  // Takes over a handle.
  explicit Array(anabranch_array* raw) : array_(std::make_shared<detail::ArrayHandle>(detail::ArrayHandle(raw))) {}
  Array(Array&&) noexcept = default;
  Array& operator=(Array&&) noexcept = default;
  ~Array() = default;

  // Null after a move.
  anabranch_array* get() const noexcept { return array_ ? array_->get() : nullptr; }
  // Gives the handle to the caller. Views then no longer keep it alive.
  [[nodiscard]] anabranch_array* release() noexcept { return array_ ? array_->release() : nullptr; }

  View<T> view() & noexcept { return {anabranch_all(get()), array_}; }
  View<const T> view() const& noexcept { return {anabranch_all(get()), array_}; }
  // Nobody could read what is written to a temporary.
  void view() const&& = delete;
  std::size_t size() const noexcept { return anabranch_all(get()).bytes / sizeof(T); }

  View<T> slice(std::size_t offset, std::size_t len, Here here = Here()) & { return view().slice(offset, len, here); }
  View<const T> slice(std::size_t offset, std::size_t len, Here here = Here()) const& {
    return view().slice(offset, len, here);
  }
  void slice(std::size_t offset, std::size_t len) const&& = delete;
  View<T> operator+(Offset offset) & { return view() + offset; }
  View<const T> operator+(Offset offset) const& { return view() + offset; }

  void set_name(const char* name, Here here = Here()) { check(anabranch_array_set_name(get(), name), here); }

 private:
  template <class>
  friend class View;
  detail::SharedArray array_;
};

// Gives a kernel a second pointer to just the range of a written argument: `launch(gelu, …)(in_place(x), x)`.
template <class A>
detail::InPlace<detail::ValueOf<A>> in_place(A&& array) noexcept {
  return {detail::operand<detail::ValueOf<A>>(array)};
}

// The elements of a pinned array, on the host. While this lives, conflicting work is refused.
template <class T>
class Mapping : detail::Handle<anabranch_mapping, anabranch_mapping_free> {
 public:
  Mapping(anabranch_mapping* raw, T* first, std::size_t len) noexcept : Handle(raw), data_(first), size_(len) {}

  T* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }
  T* begin() const noexcept { return data_; }
  T* end() const noexcept { return data_ + size_; }
  T& operator[](std::size_t index) const noexcept { return data_[index]; }

 private:
  T* data_;
  std::size_t size_;
};

// Elements in page-locked host memory. `read` and `write` first wait for the work that conflicts with them.
template <class T>
class PinnedArray : public Array<T> {
 public:
  using Array<T>::Array;

  [[nodiscard]] Mapping<const T> read(Here here = Here()) const { return map<const T>(ANABRANCH_ACCESS_READ, here); }
  [[nodiscard]] Mapping<T> write(Here here = Here()) { return map<T>(ANABRANCH_ACCESS_WRITE, here); }

 private:
  template <class U>
  Mapping<U> map(anabranch_access access, Here here) const {
    void* data = nullptr;
    auto* raw = detail::ask<anabranch_mapping*>(here, anabranch_map, this->get(), access, &data);
    return Mapping<U>(raw, static_cast<U*>(data), this->size());
  }
};

// A kernel that is compiled at run time. Its pointers to const are read, and its other pointers written.
template <class... Parameters>
class Kernel : public detail::KernelHandle {
 public:
  using Handle::Handle;
};

// Blocks or threads along x, y and z: a number, a braced list or a dim3.
struct Extent {
  template <class N, std::enable_if_t<std::is_integral_v<N>, int> = 0>
  Extent(N along_x) noexcept : x(static_cast<std::size_t>(along_x)) {}
  Extent(std::size_t along_x, std::size_t along_y, std::size_t along_z = 1) noexcept
      : x(along_x), y(along_y), z(along_z) {}
  template <class Dim3, class = decltype(Dim3::z)>
  Extent(const Dim3& all) noexcept : x(all.x), y(all.y), z(all.z) {}

  std::size_t x, y = 1, z = 1;
};

// A launch that lacks only its arguments.
template <class... Parameters>
class [[nodiscard]] Launch {
 public:
  void operator()(typename detail::Parameter<Parameters>::Argument... arguments) const&& {
    const std::array<anabranch_argument, sizeof...(Parameters)> all{detail::Parameter<Parameters>::bind(arguments)...};
    detail::call(here_, anabranch_launch, stream_, kernel_, &grid_, all.data(), all.size());
  }

 private:
  friend class Stream;
  Launch(const anabranch_stream* stream, const anabranch_kernel* kernel, Extent blocks, Extent threads,
         std::size_t shared_bytes, Here here) noexcept
      : stream_(stream),
        kernel_(kernel),
        grid_{sizeof grid_, {blocks.x, blocks.y, blocks.z}, {threads.x, threads.y, threads.z}, shared_bytes},
        here_(here) {}

  const anabranch_stream* stream_;
  const anabranch_kernel* kernel_;
  anabranch_grid grid_;
  Here here_;
};

// c = alpha · a · b + beta · c. The other fields are anabranch_matmul_desc's, and the arrays give the type.
struct Matmul : anabranch_matmul_desc {
  Matmul(std::size_t rows, std::size_t columns, std::size_t terms, std::uint32_t with = 0) noexcept
      : anabranch_matmul_desc{sizeof(anabranch_matmul_desc), 0, with, rows, columns, terms, 1, {}, {}} {}

  float alpha = 1, beta = 0;
};

// A convolution. Its fields are anabranch_conv2d_desc's, and the arrays give the type.
struct Conv2d : anabranch_conv2d_desc {
  using Shape = std::array<std::size_t, 4>;

  Conv2d(Shape x, Shape w, std::uint32_t with = 0) noexcept
      : anabranch_conv2d_desc{sizeof(anabranch_conv2d_desc),
                              0,
                              with,
                              {x[0], x[1], x[2], x[3]},
                              {w[0], w[1], w[2], w[3]},
                              {},
                              {1, 1},
                              {1, 1},
                              1} {}

  Shape output_shape(Here here = Here()) const {
    Shape shape{};
    check(anabranch_conv2d_output_shape(this, shape.data()), here);
    return shape;
  }
};

// activation(result + residual + bias). A default view is left out.
template <class T>
struct Epilogue {
  View<const T> bias{}, residual{};
  anabranch_activation activation = ANABRANCH_ACTIVATION_NONE;

  anabranch_epilogue get() const noexcept {
    return {sizeof(anabranch_epilogue), bias.get(), residual.get(), activation};
  }
};

// What foreign code may use while it runs. Cast the handles to NVIDIA's types.
class Lent {
 public:
  explicit Lent(const anabranch_lent* raw) noexcept : raw_(raw) {}

  void* stream(Here here = Here()) const { return handle(ANABRANCH_HANDLE_STREAM, here); }
  void* cublas(Here here = Here()) const { return handle(ANABRANCH_HANDLE_CUBLAS, here); }
  void* cublas_lt(Here here = Here()) const { return handle(ANABRANCH_HANDLE_CUBLAS_LT, here); }
  void* cudnn(Here here = Here()) const { return handle(ANABRANCH_HANDLE_CUDNN, here); }
  void* scratch(std::size_t bytes, Here here = Here()) const {
    return detail::ask<void*>(here, anabranch_lent_scratch, raw_, bytes);
  }

 private:
  void* handle(anabranch_handle_kind kind, Here here) const {
    return detail::ask<void*>(here, anabranch_lent_handle, raw_, kind);
  }

  const anabranch_lent* raw_;
};

// The name of an operation, and the place where it is given.
struct Label {
  Label(const char* text, Here at = Here()) noexcept : name(text), here(at) {}

  const char* name;
  Here here;
};

// Recorded work. See Device::capture.
using Graph = detail::Handle<anabranch_graph, anabranch_graph_free>;
// Holds a stream still until it is destroyed.
using Gate = detail::Handle<anabranch_gate, anabranch_gate_free>;
// Names its thread's work in profiles until it is destroyed.
using Range = detail::Handle<anabranch_range, anabranch_range_free>;

// Times a device's operations until its table or trace is first asked for.
class Profiler : public detail::Handle<anabranch_profiler, anabranch_profiler_free> {
 public:
  using Handle::Handle;

  std::string table(Here here = Here()) { return detail::ask<const char*>(here, anabranch_profiler_table, get()); }
  void write_trace(const char* path, Here here = Here()) { check(anabranch_profiler_write_trace(get(), path), here); }
};

// A queue of operations, whose operands are arrays, pinned arrays or views.
class Stream : public detail::Handle<anabranch_stream, anabranch_stream_free> {
 public:
  Stream() = default;

  // An array with unspecified contents.
  template <class T>
  Array<T> alloc(std::size_t len, Here here = Here()) const {
    return Array<T>(detail::ask<anabranch_array*>(here, anabranch_alloc, get(), detail::bytes_of<T>(len, here)));
  }

  template <class T>
  Array<T> zeros(std::size_t len, Here here = Here()) const {
    auto array = alloc<T>(len, here);
    const unsigned char zero = 0;
    detail::call(here, anabranch_fill, get(), array.view().get(), &zero, 1);
    return array;
  }

  template <class T>
  Array<T> array_from(const std::vector<T>& values, Here here = Here()) const {
    auto array = alloc<T>(values.size(), here);
    upload(values.data(), values.size(), array, here);
    return array;
  }

  // An array of memory that other code has allocated. `owner` is released, on any thread, once the array and
  // its work are gone.
  template <class T>
  Array<T> wrap(T* pointer, std::size_t len, std::shared_ptr<void> owner, Here here = Here()) const {
    const std::size_t bytes = detail::bytes_of<T>(len, here);
    void (*const deleter)(void*) = [](void* user) { delete static_cast<std::shared_ptr<void>*>(user); };
    void* user = new std::shared_ptr<void>(std::move(owner));
    return Array<T>(detail::ask<anabranch_array*>(here, anabranch_wrap, get(), pointer, bytes, deleter, user));
  }

  template <class From, class To>
  void copy(const From& from, To&& to, Here here = Here()) const {
    using T = detail::ValueOf<To>;
    detail::call(here, anabranch_copy, get(), detail::operand<const T>(from), detail::operand<T>(to));
  }

  template <class T, class To>
  void upload(const T* values, std::size_t len, To&& to, Here here = Here()) const {
    detail::call(here, anabranch_upload, get(), values, detail::bytes_of<T>(len, here), detail::operand<T>(to));
  }

  // Blocks until the values are there, as `to_vector` does.
  template <class From, class T>
  void download(const From& from, T* values, std::size_t len, Here here = Here()) const {
    detail::call(here, anabranch_download, get(), detail::operand<const T>(from), values,
                 detail::bytes_of<T>(len, here));
  }

  template <class From>
  std::vector<detail::ValueOf<From>> to_vector(const From& from, Here here = Here()) const {
    if constexpr (std::is_same_v<detail::ValueOf<From>, bool>) {
      // A vector of `bool` holds bits, so the bytes pass through an array.
      const auto values = std::make_unique<bool[]>(from.size());
      download(from, values.get(), from.size(), here);
      return std::vector<bool>(values.get(), values.get() + from.size());
    } else {
      std::vector<detail::ValueOf<From>> values(from.size());
      download(from, values.data(), values.size(), here);
      return values;
    }
  }

  template <class To>
  void fill(To&& to, const detail::ValueOf<To>& value, Here here = Here()) const {
    detail::call(here, anabranch_fill, get(), detail::operand<detail::ValueOf<To>>(to), std::addressof(value),
                 sizeof value);
  }

  // `kernel<<<blocks, threads, shared_bytes, stream>>>(x, y)` is written
  // `stream.launch(kernel, blocks, threads, shared_bytes)(x, y)`.
  template <class... Parameters>
  Launch<Parameters...> launch(const Kernel<Parameters...>& kernel, Extent blocks, Extent threads,
                               std::size_t shared_bytes = 0, Here here = Here()) const {
    return {get(), kernel.get(), blocks, threads, shared_bytes, here};
  }

  // The same for a __global__ function, in a file that nvcc compiles.
  template <class... Parameters>
  Launch<Parameters...> launch(void (*function)(Parameters...), Extent blocks, Extent threads,
                               std::size_t shared_bytes = 0, Here here = Here()) const {
    if (get() == nullptr) detail::refuse("the stream is null", here);
    const anabranch_kernel* kernel = shared_->find(reinterpret_cast<const void*>(function));
    if (kernel == nullptr) kernel = detail::load_global(*shared_, function, here);
    return {get(), kernel, blocks, threads, shared_bytes, here};
  }

  void launch(detail::write_the_arguments_of_a_kernel_template_after_its_name&, Extent, Extent,
              std::size_t = 0) const = delete;

  // Calls `body(lent, pointers...)` as an operation. Const arrays and views of const are only read.
  template <class Body, class... Operands>
  void foreign(Label label, Body&& body, Operands&&... operands) const {
    const std::array<anabranch_argument, sizeof...(Operands)> all{
        detail::declare<detail::ElementOf<Operands>>(detail::raw(operands))...};
    const auto typed = [&body](const anabranch_lent* lent, void* const* pointers) {
      spread<detail::ElementOf<Operands>...>(body, Lent(lent), pointers, std::index_sequence_for<Operands...>());
    };
    detail::Callback<decltype(typed)> callback{typed, {}};
    const auto call = callback.template call<const anabranch_lent*, void* const*>;
    anabranch_set_place(label.here.file, label.here.line);
    callback.finish(anabranch_foreign(get(), label.name, all.data(), all.size(), call, &callback), label.here);
  }

  template <class A, class B, class C, class T = detail::ValueOf<C>>
  void matmul(Matmul product, const A& a, const B& b, C&& c, const Epilogue<detail::ValueOf<C>>& epilogue = {},
              Here here = Here()) const {
    const anabranch_epilogue after = epilogue.get();
    product.element = TypeOf<T>::value;
    detail::call(here, anabranch_matmul, get(), &product, product.alpha, detail::operand<const T>(a),
                 detail::operand<const T>(b), product.beta, detail::operand<T>(c), &after);
  }

  template <class X, class W, class Y>
  void conv2d(Conv2d conv, const X& x, const W& w, Y&& y, const Epilogue<detail::ValueOf<Y>>& epilogue = {},
              Here here = Here()) const {
    const anabranch_epilogue after = epilogue.get();
    convolve(anabranch_conv2d, conv, x, w, y, here, &after);
  }

  template <class Dy, class W, class Dx>
  void conv2d_backward_data(Conv2d conv, const Dy& dy, const W& w, Dx&& dx, Here here = Here()) const {
    convolve(anabranch_conv2d_backward_data, conv, dy, w, dx, here);
  }

  template <class Dy, class X, class Dw>
  void conv2d_backward_filter(Conv2d conv, const Dy& dy, const X& x, Dw&& dw, Here here = Here()) const {
    convolve(anabranch_conv2d_backward_filter, conv, dy, x, dw, here);
  }

  template <class Dy, class Db, class T = detail::ValueOf<Db>>
  void conv2d_backward_bias(Conv2d conv, const Dy& dy, Db&& db, Here here = Here()) const {
    conv.element = TypeOf<T>::value;
    detail::call(here, anabranch_conv2d_backward_bias, get(), &conv, detail::operand<const T>(dy),
                 detail::operand<T>(db));
  }

  // Lends an array or view as a tensor, which is read-only if its elements are const. The caller owns it.
  template <class A>
  [[nodiscard]] DLManagedTensorVersioned* export_dlpack(A&& array, const std::vector<std::size_t>& shape,
                                                        Here here = Here()) const {
    const anabranch_access access =
        std::is_const_v<detail::ElementOf<A>> ? ANABRANCH_ACCESS_READ : ANABRANCH_ACCESS_WRITE;
    return detail::ask<DLManagedTensorVersioned*>(here, anabranch_dlpack_export, get(), array.view().get(), access,
                                                  TypeOf<detail::ValueOf<A>>::value, shape.data(), shape.size());
  }

  // Takes over a DLManagedTensorVersioned of T, even if this throws. It needs dlpack.h.
  template <class T, class Tensor>
  Array<T> import_dlpack(Tensor* tensor, Here here = Here()) const {
    anabranch_type found = 0;
    if (tensor != nullptr && tensor->version.major == 1) {
      const auto type = tensor->dl_tensor.dtype;
      found = type.code | anabranch_type{type.bits} << 8 | anabranch_type{type.lanes} << 16;
    }
    Array<T> array(detail::ask<anabranch_array*>(here, anabranch_dlpack_import, get(), tensor));
    if (found != TypeOf<std::remove_const_t<T>>::value) detail::refuse("the tensor has another element type", here);
    return array;
  }

  void replay(const Graph& graph, Here here = Here()) const {
    detail::call(here, anabranch_replay, get(), graph.get());
  }

  // Forks a stream that starts after the work so far on this one, and that this one waits for once it is destroyed.
  [[nodiscard]] AuxStream aux(Here here = Here()) const;

  void wait_for(const Stream& other, Here here = Here()) const {
    detail::call(here, anabranch_stream_wait_for, get(), other.get());
  }
  void synchronize(Here here = Here()) const { check(anabranch_stream_synchronize(get()), here); }
  bool is_idle(Here here = Here()) const { return detail::ask<bool>(here, anabranch_stream_is_idle, get()); }
  void set_name(const char* name, Here here = Here()) const { check(anabranch_stream_set_name(get(), name), here); }
  void set_auto_graphs(bool on, Here here = Here()) const { check(anabranch_stream_set_auto_graphs(get(), on), here); }
  [[nodiscard]] Gate stall(Here here = Here()) const {
    return Gate(detail::ask<anabranch_gate*>(here, anabranch_stream_stall, get()));
  }

 private:
  friend class Device;
  Stream(anabranch_stream* raw, std::shared_ptr<detail::Shared> shared) noexcept
      : Handle(raw), shared_(std::move(shared)) {}

  template <class... T, class Body, std::size_t... At>
  static void spread(Body& body, const Lent& lent, [[maybe_unused]] void* const* pointers, std::index_sequence<At...>) {
    body(lent, static_cast<T*>(pointers[At])...);
  }

  template <class Function, class A, class B, class C, class... Rest>
  void convolve(Function function, Conv2d& conv, const A& a, const B& b, C& c, Here here, Rest... rest) const {
    using T = detail::ValueOf<C>;
    conv.element = TypeOf<T>::value;
    detail::call(here, function, get(), &conv, detail::operand<const T>(a), detail::operand<const T>(b),
                 detail::operand<T>(c), rest...);
  }

  std::shared_ptr<detail::Shared> shared_;
};

// An auxiliary stream, which joins its primary when it is destroyed or assigned to.
class AuxStream : public Stream {
 public:
  // Joins now, and throws the error that the destructor would drop.
  void join(Here here = Here()) { check(anabranch_stream_free(release()), here); }

 private:
  friend class Stream;
  explicit AuxStream(Stream forked) noexcept : Stream(std::move(forked)) {}
};

inline AuxStream Stream::aux(Here here) const {
  return AuxStream(Stream(detail::ask<anabranch_stream*>(here, anabranch_stream_fork, get()), shared_));
}

// A GPU or the CPU. Copies are handles to the same device.
class Device {
 public:
  // Opens "auto", "cpu" or "cuda:N". Null leaves the choice to ANABRANCH_DEVICE, whose default is "auto".
  explicit Device(const char* name = nullptr, Here here = Here())
      : Device(anabranch_config{sizeof(anabranch_config), name, 0, 0}, here) {}
  explicit Device(const anabranch_config& config, Here here = Here()) : shared_(std::make_shared<detail::Shared>()) {
    shared_->device = decltype(shared_->device)(detail::ask<anabranch_device*>(here, anabranch_device_open, &config));
  }
  // With these there are no moves, so a device is never empty.
  Device(const Device&) = default;
  Device& operator=(const Device&) = default;
  ~Device() = default;

  anabranch_device* get() const noexcept { return shared_->device.get(); }
  anabranch_device_info info(Here here = Here()) const { return shared_->info(here); }
  bool is_gpu(Here here = Here()) const { return info(here).gpu >= 0; }
  anabranch_counters counters(Here here = Here()) const {
    auto found = detail::sized<anabranch_counters>();
    check(anabranch_device_get_counters(get(), &found), here);
    return found;
  }

  Stream compute(Here here = Here()) const { return open(ANABRANCH_STREAM_COMPUTE, here); }
  Stream upload(Here here = Here()) const { return open(ANABRANCH_STREAM_UPLOAD, here); }
  Stream download(Here here = Here()) const { return open(ANABRANCH_STREAM_DOWNLOAD, here); }
  Stream new_stream(Here here = Here()) const { return open(ANABRANCH_STREAM_NEW, here); }
  Stream new_urgent_stream(Here here = Here()) const { return open(ANABRANCH_STREAM_URGENT, here); }
  Stream borrow_stream(void* cuda_stream, Here here = Here()) const {
    return {detail::ask<anabranch_stream*>(here, anabranch_stream_borrow, get(), cuda_stream), shared_};
  }

  // Plans and tunes a call on arrays of T ahead of its first use. `with` has ANABRANCH_PREPARE flags.
  template <class T>
  void prepare(Matmul product, std::uint32_t with = 0, Here here = Here()) const {
    product.element = TypeOf<T>::value;
    check(anabranch_prepare_matmul(get(), &product, product.alpha, product.beta, with), here);
  }

  template <class T>
  void prepare(Conv2d conv, std::uint32_t with = 0, Here here = Here()) const {
    conv.element = TypeOf<T>::value;
    check(anabranch_prepare_conv2d(get(), &conv, with), here);
  }

  template <class T>
  PinnedArray<T> pinned(std::size_t len, Here here = Here()) const {
    const std::size_t bytes = detail::bytes_of<T>(len, here);
    return PinnedArray<T>(detail::ask<anabranch_array*>(here, anabranch_alloc_pinned, get(), bytes));
  }

  // Compiles CUDA C++ with NVRTC.
  template <class... Parameters>
  Kernel<Parameters...> kernel(const char* name, const char* source, const std::vector<const char*>& options = {},
                               Here here = Here()) const {
    return load<Parameters...>(
        {sizeof(anabranch_kernel_desc), name, source, nullptr, nullptr, options.data(), options.size()}, here);
  }

  template <class... Parameters>
  Kernel<Parameters...> kernel_from_ptx(const char* name, const char* ptx, Here here = Here()) const {
    return load<Parameters...>({sizeof(anabranch_kernel_desc), name, nullptr, ptx, nullptr, nullptr, 0}, here);
  }

  // Gives the CPU the source of a __global__ function, before its first launch. On a GPU this does nothing.
  template <class... Parameters>
  void define_for_cpu(void (*function)(Parameters...), const char* name, const char* source,
                      const std::vector<const char*>& options = {}, Here here = Here()) const {
    if (!is_gpu(here))
      shared_->keep(reinterpret_cast<const void*>(function), kernel<Parameters...>(name, source, options, here));
  }

  // Records the work that `body(stream)` issues to `stream` and its forks. `flags` are the ANABRANCH_CAPTURE ones.
  template <class Body>
  [[nodiscard]] Graph capture(Body&& body, std::uint32_t flags = 0, Here here = Here()) const {
    const auto typed = [this, &body](const anabranch_stream* raw) {
      // The library owns this handle.
      const auto give_back = [](Stream* lent) { static_cast<void>(lent->release()); };
      Stream stream(const_cast<anabranch_stream*>(raw), shared_);
      const std::unique_ptr<Stream, decltype(give_back)> guard(&stream, give_back);
      body(std::as_const(stream));
    };
    detail::Callback<decltype(typed)> callback{typed, {}};
    anabranch_graph* graph = nullptr;
    const auto call = callback.template call<const anabranch_stream*>;
    anabranch_set_place(here.file, here.line);
    callback.finish(anabranch_capture(get(), flags, call, &callback, &graph), here);
    return Graph(graph);
  }

  [[nodiscard]] Profiler profile(Here here = Here()) const {
    return Profiler(detail::ask<anabranch_profiler*>(here, anabranch_profiler_start, get()));
  }
  [[nodiscard]] Range range(const char* name, Here here = Here()) const {
    return Range(detail::ask<anabranch_range*>(here, anabranch_range_start, get(), name));
  }

  void synchronize(Here here = Here()) const { check(anabranch_device_synchronize(get()), here); }
  void wait_for_deleters(Here here = Here()) const { check(anabranch_device_wait_for_deleters(get()), here); }
  void trim(Here here = Here()) const { check(anabranch_device_trim(get()), here); }

 private:
  Stream open(anabranch_stream_kind kind, Here here) const {
    return {detail::ask<anabranch_stream*>(here, anabranch_stream_open, get(), kind), shared_};
  }

  template <class... Parameters>
  Kernel<Parameters...> load(const anabranch_kernel_desc& desc, Here here) const {
    return Kernel<Parameters...>(detail::ask<anabranch_kernel*>(here, anabranch_kernel_load, get(), &desc));
  }

  std::shared_ptr<detail::Shared> shared_;
};

#ifdef __CUDACC__
namespace detail {

// What profiles call a __global__ function: its C++ name, without the parameters.
inline std::string name_of([[maybe_unused]] const void* function) {
  const char* symbol = "kernel";
#if CUDART_VERSION >= 12030
  if (cudaFuncGetName(&symbol, function) != cudaSuccess) symbol = "kernel";
#endif
  const bool is_mangled = symbol[0] == '_' && symbol[1] == 'Z';
  const std::unique_ptr<char, void (*)(void*)> plain(
      is_mangled ? abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr) : nullptr, std::free);
  const std::string name = plain ? plain.get() : symbol;
  const std::size_t start = name.rfind("void ", 0) == 0 ? 5 : 0;
  return name.substr(start, name.rfind('(') - start);
}

template <class... Parameters>
const anabranch_kernel* load_global(Shared& shared, void (*function)(Parameters...), Here here) {
  const int gpu = shared.info(here).gpu;
  if (gpu < 0) {
    refuse("the CPU needs the source of a __global__ function; see Device::define_for_cpu", here,
           ANABRANCH_ERROR_UNSUPPORTED);
  }
  // CUDA's runtime gives the function of its current device.
  const void* const stub = reinterpret_cast<const void*>(function);
  int before = gpu;
  cudaFunction_t found = nullptr;
  cudaError_t status = cudaGetDevice(&before);
  if (status == cudaSuccess) status = cudaSetDevice(gpu);
  if (status == cudaSuccess) status = cudaGetFuncBySymbol(&found, stub);
  const std::string name = status == cudaSuccess ? name_of(stub) : "";
  if (before != gpu) cudaSetDevice(before);
  if (status != cudaSuccess) {
    refuse(std::string("CUDA cannot find this __global__ function: ") + cudaGetErrorString(status), here,
           ANABRANCH_ERROR_DRIVER);
  }
  auto desc = sized<anabranch_kernel_desc>();
  desc.name = name.c_str();
  desc.function = found;
  return shared.keep(stub,
                     KernelHandle(ask<anabranch_kernel*>(here, anabranch_kernel_load, shared.device.get(), &desc)));
}

}  // namespace detail
#endif

}  // namespace anabranch
