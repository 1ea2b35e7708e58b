// What the C++ interface, and so the C one, computes and in which order. ANABRANCH_DEVICE chooses the device.

#include <dlpack/dlpack.h>

#include <algorithm>
#include <anabranch.hpp>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <random>
#include <thread>

#include "expect.h"

namespace {

using namespace anabranch;
using Floats = std::vector<float>;
using Ints = std::vector<int>;
using std::size_t;

using AddLaunch = Launch<const int*, int*, int>;
static_assert(std::is_invocable_v<AddLaunch, const Array<int>&, PinnedArray<int>&, short>);
static_assert(std::is_invocable_v<AddLaunch, std::nullptr_t, View<int>, int>);
static_assert(!std::is_invocable_v<AddLaunch, Array<int>&, const Array<int>&, int>, "a const array is written");
static_assert(!std::is_invocable_v<AddLaunch, Array<int>&, View<const int>, int>, "a const view is written");
static_assert(!std::is_invocable_v<AddLaunch, Array<float>&, Array<int>&, int>, "the types differ");
static_assert(!std::is_invocable_v<AddLaunch, const int*, int*, int>, "raw pointers cannot be ordered");
static_assert(!std::is_invocable_v<AddLaunch&, Array<int>&, Array<int>&, int>, "a kept launch could dangle");
static_assert(std::is_invocable_v<Launch<const void*, void*>, const Array<float>&, Array<int>&>);
static_assert(!std::is_invocable_v<Launch<void*>, const Array<float>&>);
static_assert(!std::is_copy_constructible_v<Array<int>> && std::is_nothrow_move_constructible_v<Array<int>>);
static_assert(std::is_convertible_v<View<int>, View<const int>> && !std::is_convertible_v<View<const int>, View<int>>);
static_assert(std::is_convertible_v<Array<int>&, View<int>> && !std::is_convertible_v<Array<int>, View<const int>>);

constexpr const char* ADD = R"(
  extern "C" __global__ void add(const int* x, int* y, int by) {
    int i = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
    y[i] += (x ? x[i] : 0) + by * SCALE;
  })";

auto load_add(const Device& device) { return device.kernel<const int*, int*, int>("add", ADD, {"-DSCALE=1"}); }

template <class Body>
std::string message_of(anabranch_status wanted, Body body) {
  try {
    body();
  } catch (const Error& error) {
    return error.status() == wanted ? error.what() : "";
  }
  return "";
}

bool has(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

void let_others_run() { std::this_thread::sleep_for(std::chrono::milliseconds(20)); }

// Random numbers. The floats are small integers, so that sums are exact in any order.
struct Dice {
  size_t upto(size_t most) { return engine() % (most + 1); }

  Floats floats(size_t len) {
    Floats values(len);
    for (float& value : values) value = static_cast<float>(upto(6)) - 3;
    return values;
  }

  std::mt19937 engine{1};  // NOLINT(bugprone-random-generator-seed): a failure must come again.
};

void const_decides_who_waits(const Device& device) {
  const auto add = load_add(device);
  const Stream first = device.new_stream(), second = device.new_stream();
  auto x = first.array_from(Ints{1, 2}), y = first.zeros<int>(2), z = first.zeros<int>(2);
  first.launch(add, 1, 2)(nullptr, y, 1);
  device.synchronize();
  {
    const Gate gate = first.stall();
    first.launch(add, 1, 2)(x, y, 10);
    // Two reads are independent, so this ends while the first stream stands still.
    second.launch(add, {1, 2}, 1)(x, z, 0);
    EXPECT(second.to_vector(z) == (Ints{1, 2}));
    second.fill(x, 100);
    second.launch(add, 2, 1)(y, z, 0);
    let_others_run();
    EXPECT(!second.is_idle());
  }
  EXPECT(second.to_vector(z) == (Ints{13, 15}));
}

void an_auxiliary_stream_joins_once(const Device& device) {
  const Stream stream = device.compute();
  stream.synchronize();
  Gate gate;
  {
    AuxStream aux = stream.aux();
    gate = aux.stall();
    const AuxStream moved = std::move(aux);
    stream.synchronize();
  }
  let_others_run();
  EXPECT(!stream.is_idle());
  gate = {};
  stream.aux().join();
  stream.synchronize();
}

void loops_are_replayed(const Device& device) {
  const auto add = load_add(device);
  const Stream stream = device.new_stream();
  auto x = stream.zeros<int>(1);
  const auto before = device.counters().replayed;
  int sum = 0;
  // A slow host holds nothing back for a while, so this goes on until it has.
  for (int step = 0; step < 20000 && device.counters().replayed == before; ++step) {
    for (int by = 0; by < 16; sum += by++) stream.launch(add, 1, 1)(nullptr, x, by);
    stream.synchronize();
  }
  EXPECT(stream.to_vector(x)[0] == sum && device.counters().replayed > before);
}

void booleans_come_back_as_a_vector(const Device& device) {
  const Stream stream = device.compute();
  auto flags = stream.zeros<bool>(3);
  stream.fill(flags.slice(1, 2), true);
  EXPECT(stream.to_vector(flags) == (std::vector<bool>{false, true, true}));
}

void fills_take_any_element(const Device& device) {
  const Stream stream = device.compute();
  Dice dice;
  for (size_t size = 1; size <= 33; ++size) {
    for (const size_t offset : {size_t{0}, size, size_t{5}}) {
      std::vector<char> element(size), wanted(400, '.');
      for (char& byte : element) byte = static_cast<char>(offset == 0 ? size : dice.upto(100));
      const size_t bytes = size * dice.upto(9);
      auto array = stream.array_from(wanted);
      check(anabranch_fill(stream.get(), array.slice(offset, bytes).get(), element.data(), size));
      for (size_t at = 0; at < bytes; ++at) wanted[offset + at] = element[at % size];
      EXPECT(stream.to_vector(array) == wanted);
    }
  }
}

void products_match_the_definition(const Device& device) {
  const Stream stream = device.compute();
  Dice dice;
  for (int round = 0; round < 40; ++round) {
    Matmul p(1 + dice.upto(5), 1 + dice.upto(5), 1 + dice.upto(5), static_cast<std::uint32_t>(dice.upto(3)));
    const bool ta = (p.flags & ANABRANCH_MATMUL_TRANSPOSE_A) != 0, tb = (p.flags & ANABRANCH_MATMUL_TRANSPOSE_B) != 0;
    const size_t rows[] = {ta ? p.k : p.m, tb ? p.n : p.k, p.m}, offset = dice.upto(3);
    size_t leading[] = {ta ? p.m : p.k, tb ? p.k : p.n, p.n}, strides[3] = {};
    const bool is_strided = round % 2 == 0;
    p.flags |= is_strided ? ANABRANCH_MATMUL_STRIDED : 0;
    p.batch = 1 + dice.upto(2), p.alpha = 2, p.beta = -1;
    for (int at = 0; at < 3; ++at) {
      if (dice.upto(2) == 0) p.leading[at] = ++leading[at];
      p.strides[at] = (rows[at] * leading[at]) + 2;
      strides[at] = p.strides[at] - (is_strided ? 0 : 2);
    }
    const Floats a = dice.floats(offset + (p.batch * strides[0])), b = dice.floats(p.batch * strides[1]);
    const Floats bias = dice.floats(p.n), residual = dice.floats(p.batch * strides[2]);
    Floats c = dice.floats(residual.size());

    const auto on_a = stream.array_from(a), on_bias = stream.array_from(bias),
               on_residual = stream.array_from(residual);
    auto on_c = stream.array_from(c);
    device.prepare<float>(p, ANABRANCH_PREPARE_BIAS | ANABRANCH_PREPARE_RESIDUAL | ANABRANCH_PREPARE_RELU);
    stream.matmul(p, on_a.slice(offset, a.size() - offset), stream.array_from(b), on_c,
                  {on_bias, on_residual, ANABRANCH_ACTIVATION_RELU});
    for (size_t at = 0; at < p.batch * p.m * p.n; ++at) {
      const size_t one = at / p.n / p.m, i = at / p.n % p.m, j = at % p.n;
      float sum = 0;
      for (size_t t = 0; t < p.k; ++t) {
        sum += a[offset + (one * strides[0]) + (ta ? (t * leading[0]) + i : (i * leading[0]) + t)] *
               b[(one * strides[1]) + (tb ? (j * leading[1]) + t : (t * leading[1]) + j)];
      }
      const size_t place = (one * strides[2]) + (i * leading[2]) + j;
      c[place] = std::max(0.0F, (2 * sum) - c[place] + residual[place] + bias[j]);
    }
    EXPECT(stream.to_vector(on_c) == c);
  }
}

void half_types_are_told_apart(const Device& device) {
  const Stream stream = device.compute();
  // 3 and 9 in each type.
  const std::array<std::array<std::uint32_t, 3>, 2> cases{
      {{ANABRANCH_TYPE_F16, 0x4200, 0x4880}, {ANABRANCH_TYPE_BF16, 0x4040, 0x4110}}};
  for (const auto& [element, three, nine] : cases) {
    auto x = stream.array_from(std::vector<std::uint16_t>(2, static_cast<std::uint16_t>(three)));
    Matmul product(1, 1, 1);
    product.element = element;
    const anabranch_view a = x.slice(0, 1).get();
    check(anabranch_matmul(stream.get(), &product, 1, a, a, 0, x.slice(1, 1).get(), nullptr));
    EXPECT(stream.to_vector(x)[1] == nine);
  }
}

void convolutions_match_the_definition(const Device& device) {
  const Stream stream = device.compute();
  Dice dice;
  for (int round = 0; round < 20; ++round) {
    const size_t groups = 1 + dice.upto(1), ins = 1 + dice.upto(2), outs = 1 + dice.upto(2);
    const Conv2d::Shape xs{2, groups * ins, 5 + dice.upto(2), 5 + dice.upto(2)};
    const Conv2d::Shape ws{groups * outs, ins, 1 + dice.upto(2), 1 + dice.upto(2)};
    const bool nhwc = round % 2 == 0;
    Conv2d conv(xs, ws, nhwc ? ANABRANCH_CONV_NHWC : 0);
    conv.groups = groups;
    for (int d = 0; d < 2; ++d) {
      conv.padding[d] = dice.upto(1), conv.stride[d] = 1 + dice.upto(1), conv.dilation[d] = 1 + dice.upto(1);
    }
    const Conv2d::Shape ys = conv.output_shape();
    const auto len = [](const Conv2d::Shape& s) { return s[0] * s[1] * s[2] * s[3]; };
    const auto split = [](const Conv2d::Shape& s, size_t at) {
      return Conv2d::Shape{at / s[3] / s[2] / s[1], at / s[3] / s[2] % s[1], at / s[3] % s[2], at % s[3]};
    };
    const auto place = [nhwc](const Conv2d::Shape& s, const Conv2d::Shape& i) {
      return nhwc ? ((((i[0] * s[2]) + i[2]) * s[3] + i[3]) * s[1]) + i[1]
                  : ((((i[0] * s[1]) + i[1]) * s[2] + i[2]) * s[3]) + i[3];
    };

    const Floats x = dice.floats(len(xs)), w = dice.floats(len(ws)), dy = dice.floats(len(ys)),
                 bias = dice.floats(ys[1]);
    Floats y(dy.size()), dx(x.size()), dw(w.size()), db(bias.size());
    for (size_t out = 0; out < y.size(); ++out) {
      const Conv2d::Shape o = split(ys, out);
      const size_t at_y = place(ys, o);
      y[at_y] = bias[o[1]], db[o[1]] += dy[at_y];
      for (size_t tap = 0; tap < w.size() / ws[0]; ++tap) {
        const Conv2d::Shape t = split(ws, (o[1] * w.size() / ws[0]) + tap);
        // A place in the padding wraps around, and so is too large.
        const size_t row = (o[2] * conv.stride[0]) + (t[2] * conv.dilation[0]) - conv.padding[0];
        const size_t column = (o[3] * conv.stride[1]) + (t[3] * conv.dilation[1]) - conv.padding[1];
        if (row >= xs[2] || column >= xs[3]) continue;
        const size_t at_x = place(xs, {o[0], (o[1] / outs * ins) + t[1], row, column}), at_w = place(ws, t);
        y[at_y] += x[at_x] * w[at_w], dx[at_x] += dy[at_y] * w[at_w], dw[at_w] += dy[at_y] * x[at_x];
      }
    }

    const auto on_x = stream.array_from(x), on_w = stream.array_from(w), on_dy = stream.array_from(dy);
    const auto on_bias = stream.array_from(bias);
    auto on_y = stream.alloc<float>(y.size()), on_dx = stream.alloc<float>(x.size());
    auto on_dw = stream.alloc<float>(w.size()), on_db = stream.alloc<float>(db.size());
    device.prepare<float>(conv, ANABRANCH_PREPARE_BIAS);
    device.prepare<float>(conv, ANABRANCH_PREPARE_BACKWARD_FILTER);
    stream.conv2d(conv, on_x, on_w, on_y, {on_bias});
    stream.conv2d_backward_data(conv, on_dy, on_w, on_dx);
    stream.conv2d_backward_filter(conv, on_dy, on_x, on_dw);
    stream.conv2d_backward_bias(conv, on_dy, on_db);
    EXPECT(stream.to_vector(on_y) == y && stream.to_vector(on_dx) == dx);
    EXPECT(stream.to_vector(on_dw) == dw && stream.to_vector(on_db) == db);
  }
}

void a_graph_replays_and_an_exception_ends_its_capture(const Device& device) {
  const auto add = load_add(device);
  const Stream stream = device.compute();
  auto x = stream.array_from(Ints{1, 2});
  const auto twice = [&](const Stream& s) {
    auto copy = s.alloc<int>(2);
    s.copy(x, copy);
    s.aux().launch(add, 1, 2)(copy, x, 0);
  };
  const Graph graph = device.capture(twice);
  bool caught = false;
  try {
    const Graph never = device.capture([&](const Stream& s) { twice(s), throw std::out_of_range("ours"); });
  } catch (const std::out_of_range&) {
    caught = true;
  }
  stream.replay(graph);
  stream.replay(graph);
  EXPECT(caught && stream.to_vector(x) == (Ints{4, 8}));
  const auto wait = [&] { const Graph never = device.capture([](const Stream& s) { s.synchronize(); }); };
  EXPECT(has(message_of(ANABRANCH_ERROR_IN_CAPTURE, wait), "capture"));
}

void foreign_code_gets_its_pointers_in_order() {
  const Stream stream = Device("cpu").compute();
  auto x = stream.array_from(Ints{1, 2, 3});
  const auto y = stream.array_from(Floats{10});
  const auto body = [](const Lent& lent, int* sum, const float* ten, const int* last) {
    int* scratch = static_cast<int*>(lent.scratch(sizeof(int)));
    *scratch = *last + static_cast<int>(*ten);
    *sum += *scratch;
  };
  stream.foreign("sum", body, x.slice(0, 1), y, std::as_const(x).slice(2, 1));
  EXPECT(stream.to_vector(x) == (Ints{14, 2, 3}));
  const auto ask = [&] { stream.foreign("ask", [](const Lent& lent) { lent.stream(); }); };
  EXPECT(has(message_of(ANABRANCH_ERROR_UNSUPPORTED, ask), "CUDA"));
}

void an_error_names_its_line(const Device& device) {
  const auto add = load_add(device);
  const Stream stream = device.compute();
  auto x = stream.zeros<int>(4);
  const auto at = [](int line) { return std::string(__FILE__) + ":" + std::to_string(line) + ": "; };
  const auto overlap = ANABRANCH_ERROR_OVERLAP, invalid = ANABRANCH_ERROR_INVALID_ARGUMENT;
  EXPECT(has(message_of(overlap, [&] { stream.launch(add, 1, 1)(x, x, 0); }), at(__LINE__) + "anabranch_launch"));
  EXPECT(has(message_of(invalid, [&] { x.slice(3, 2); }), at(__LINE__) + "2 elements at 3 are not within 4"));
  EXPECT(has(message_of(invalid, [&] { stream.alloc<int>(SIZE_MAX / 2); }), "overflows"));
  EXPECT(has(message_of(invalid, [&] { x.slice(1, 2).cast<double>(); }), "aligned"));
  EXPECT(has(message_of(invalid, [&] { stream.launch(add, -1, 1)(nullptr, x, 0); }), "blocks"));
  EXPECT(has(message_of(invalid, [&] { stream.fill(Array<int>(), 0); }), "null"));
}

void the_cpu_catches_an_overrun() {
  const Device device("cpu");
  const Stream stream = device.compute();
  auto x = stream.zeros<int>(8);
  const auto overrun = [&] { stream.launch(load_add(device), 1, 3)(nullptr, x.slice(0, 2), 1), stream.synchronize(); };
  EXPECT(has(message_of(ANABRANCH_ERROR_KERNEL, overrun), "offset 8 of parameter 1"));
}

// The mistake of a kernel with this body, which runs in two warps on an array that is not set.
anabranch_mistake mistake_of(const std::string& body) {
  const Device device("cpu");
  const Stream stream = device.compute();
  const std::string source = "extern \"C\" __global__ void planted(int* x) { " + body + " }";
  auto x = stream.alloc<int>(64);
  try {
    stream.launch(device.kernel<int*>("planted", source.c_str()), 1, 64)(x);
    stream.to_vector(x);
  } catch (const Error& error) {
    return error.mistake();
  }
  return ANABRANCH_MISTAKE_NONE;
}

void the_cpu_names_races_and_unset_values() {
  EXPECT(mistake_of("x[threadIdx.x] = 1;") == ANABRANCH_MISTAKE_NONE);
  EXPECT(mistake_of("x[0] = threadIdx.x;") == ANABRANCH_MISTAKE_RACE);
  EXPECT(mistake_of("x[threadIdx.x] += 1;") == ANABRANCH_MISTAKE_UNSET);
}

void a_kernel_may_not_write_what_it_is_given_to_read() {
  const Device device("cpu");
  const Stream stream = device.compute();
  const auto kernel = device.kernel<const int*>("planted", "extern \"C\" __global__ void planted(int* x) { *x = 1; }");
  const auto x = stream.zeros<int>(1);
  const auto launch = [&] { stream.launch(kernel, 1, 1)(x); };
  EXPECT(has(message_of(ANABRANCH_ERROR_INVALID_ARGUMENT, launch), "writes parameter 0 at <source>:1"));
}

void memory_is_wrapped_exported_and_imported() {
  const Stream stream = Device("cpu").compute();
  const auto values = std::make_shared<Ints>(Ints{1, 2, 3, 4});
  auto x = stream.wrap(values->data(), values->size(), values);
  {
    const auto y = stream.import_dlpack<int>(stream.export_dlpack(std::as_const(x), {2, 2}));
    EXPECT(stream.to_vector(y) == *values && stream.to_vector(x) == *values);
    EXPECT(has(message_of(ANABRANCH_ERROR_IN_USE, [&] { stream.fill(x, 0); }), "lent"));
  }
  auto z = stream.zeros<int>(4);
  const auto as_floats = [&] { stream.import_dlpack<float>(stream.export_dlpack(z, {4})); };
  EXPECT(has(message_of(ANABRANCH_ERROR_INVALID_ARGUMENT, as_floats), "another element type"));
}

void threads_share_handles(const Device& device) {
  const auto add = load_add(device);
  auto x = device.compute().zeros<int>(1);
  std::array<std::thread, 4> threads;
  for (std::thread& thread : threads) {
    thread = std::thread([&, stream = device.new_stream()] {
      for (int step = 0; step < 200; ++step) stream.launch(add, 1, 1)(nullptr, x, 1);
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT(device.compute().to_vector(x)[0] == 800);
}

void a_view_keeps_its_array(const Device& device) {
  const Stream s = device.compute();
  auto x = s.array_from(Ints{1, 2, 3});
  const View<int> old = x + 1;
  x = Array<int>();
  x = s.array_from(Ints{4, 5, 6});
  s.fill(old + 1, 9);
  EXPECT(s.to_vector(x) == Ints({4, 5, 6}) && s.to_vector(old) == Ints({2, 9}));
  EXPECT(has(message_of(ANABRANCH_ERROR_INVALID_ARGUMENT, [&] { x + 4; }), "at 4 are not within 3"));
  anabranch_array_free(x.release());
}

void operands_may_be_absent_or_in_place(const Device& device) {
  const auto add = load_add(device);
  const Stream s = device.compute();
  auto x = s.array_from(Ints{1, 2}), y = s.zeros<int>(2);
  for (const bool has_x : {true, false}) s.launch(add, 1, 2)(has_x ? x.view() : nullptr, y, 10);
  s.launch(add, 1, 2)(in_place(y), y, 0);
  EXPECT(s.to_vector(y) == Ints({42, 44}));
  EXPECT(has(message_of(ANABRANCH_ERROR_OVERLAP, [&] { s.launch(add, 1, 2)(y, y, 0); }), "pointer to const"));
  EXPECT(has(message_of(ANABRANCH_ERROR_OVERLAP, [&] { s.launch(add, 1, 1)(in_place(y + 1), y, 0); }), "same range"));
}

void a_profile_has_our_names(const Device& device) {
  const auto add = load_add(device);
  const Stream stream = device.new_stream();
  stream.set_name("our stream");
  auto x = stream.zeros<int>(1);
  Profiler profiler = device.profile();
  {
    const Range range = device.range("our range");
    stream.launch(add, 1, 1)(nullptr, x, 1);
    std::thread([&] { FAILS(anabranch_range_free(range.get()), INVALID_ARGUMENT, "another thread"); }).join();
  }
  EXPECT(has(profiler.table(), "add") && has(profiler.table(), "our range"));
  const auto path = std::filesystem::temp_directory_path() / ("trace-" + std::to_string(std::random_device()()));
  profiler.write_trace(path.c_str());
  std::ifstream file(path);
  std::filesystem::remove(path);
  const std::string trace(std::istreambuf_iterator<char>(file), {});
  EXPECT(has(trace, "our stream") && has(trace, "results.cpp:") && !has(trace, ".rs:"));
  EXPECT(has(message_of(ANABRANCH_ERROR_SYSTEM, [&] { profiler.write_trace("no/folder"); }), "no/folder"));
}

}  // namespace

int main() try {
  const Device device;
  const_decides_who_waits(device);
  an_auxiliary_stream_joins_once(device);
  loops_are_replayed(device);
  booleans_come_back_as_a_vector(device);
  fills_take_any_element(device);
  products_match_the_definition(device);
  half_types_are_told_apart(device);
  convolutions_match_the_definition(device);
  a_graph_replays_and_an_exception_ends_its_capture(device);
  foreign_code_gets_its_pointers_in_order();
  an_error_names_its_line(device);
  the_cpu_catches_an_overrun();
  the_cpu_names_races_and_unset_values();
  a_kernel_may_not_write_what_it_is_given_to_read();
  memory_is_wrapped_exported_and_imported();
  threads_share_handles(device);
  a_view_keeps_its_array(device);
  operands_may_be_absent_or_in_place(device);
  a_profile_has_our_names(device);
} catch (const std::exception& error) {
  fprintf(stderr, "%s\n", error.what());
  return 1;
}
