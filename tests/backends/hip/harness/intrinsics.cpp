// What each AMD intrinsic of LLVM does. One that has no model here makes its code object fail to load.
#include <algorithm>
#include <cmath>
#include <cstdio>

#include "lanes.h"

#define MODEL(family) extern "C" void model_##family(Call& call, uintptr_t site, const char* name, int result_bytes)
#define WAVE_MODEL(family, ...)                               \
  MODEL(family) {                                             \
    static const WaveInstruction instruction{__VA_ARGS__};    \
    current->turns += site <= current->site;                  \
    current->call = &call, current->site = site;              \
    current->name = name, current->instruction = &instruction; \
    current->state = Lane::IN_WAVE_INSTRUCTION;               \
    suspend();                                                \
  }

extern "C" void standin_yield() { suspend(); }
extern "C" void standin_trap() { fault(LAUNCH_FAILURE, "the kernel trapped"); }

MODEL(workitem_id_x) { call.give(current->thread); }
MODEL(workgroup_id_x) { call.give(current->block[0]); }
MODEL(workgroup_id_y) { call.give(current->block[1]); }
MODEL(workgroup_id_z) { call.give(current->block[2]); }
MODEL(s_barrier) { current->state = Lane::AT_BARRIER, suspend(); }
MODEL(s_setreg) {}

MODEL(alignbyte) {
  call.give<uint32_t>((uint64_t(call.get<uint32_t>(0)) << 32 | call.get<uint32_t>(1)) >> 8 * (call.get<int>(2) & 3));
}

// Lane exchanges. A source of -1 is no lane. LLVM may widen the values to 64 bits.

static Lane* first_of(const Wave& wave) { return *std::find_if(wave.begin(), wave.end(), [](Lane* lane) { return lane; }); }

template <int (*source)(const Call&, int), int operand> void exchange(const Wave& wave) {
  for (size_t i = 0; i < wave.size(); ++i)
    if (wave[i]) {
      Lane* from = wave[source(*wave[i]->call, i) % wave.size()];
      wave[i]->call->give(from ? from->call->get<uint64_t>(operand) : 0);
    }
}

static int by_address(const Call& call, int) { return call.get<uint32_t>(0) / 4 % 64; }
static int by_number(const Call& call, int) { return call.get<uint32_t>(1) % 64; }

static int by_masks(const Call& call, int lane) {
  const int masks = call.get<int>(1);
  if (masks >> 15) fault(LAUNCH_FAILURE, "this mode of ds_swizzle has no model");
  return (lane & 32) | (((lane & masks & 31) | (masks >> 5 & 31)) ^ (masks >> 10 & 31));
}

static int from_other_row(const Call& call, int lane) {
  return ((lane & ~15) ^ 16) | (call.get<uint32_t>(2 + lane % 16 / 8) >> 4 * (lane % 8) & 15);
}

static int by_control(const Call& call, int lane) {
  const int control = call.get<int>(2), count = control & 15, row = lane & ~15, own = lane & 15;
  if (call.get<int>(3) == 15 && call.get<int>(4) == 15) {
    if (control < 0x100) return (lane & ~3) | (control >> 2 * (lane & 3) & 3);
    if (control >> 4 == 0x10) return own + count < 16 ? lane + count : -1;  // row_shl
    if (control >> 4 == 0x11) return own >= count ? lane - count : -1;      // row_shr
    if (control >> 4 == 0x12) return row | ((own - count) & 15);            // row_ror
    if (control >> 4 == 0x16) return lane ^ count;                          // row_xmask
  }
  fault(LAUNCH_FAILURE, "this DPP control has no model");
}

static void move_by_control(const Wave& wave) {
  for (size_t i = 0; i < wave.size(); ++i)
    if (Call* call = wave[i] ? wave[i]->call : 0) {
      const int from = by_control(*call, i);
      const uint64_t otherwise = call->get<bool>(5) ? 0 : call->get<uint64_t>(0);
      call->give(from >= 0 && wave[from] ? wave[from]->call->get<uint64_t>(1) : otherwise);
    }
}

static void read_first(const Wave& wave) {
  for (Lane* lane : wave)
    if (lane) lane->call->give(first_of(wave)->call->get<uint64_t>(0));
}

static void read_lane(const Wave& wave) {
  for (Lane* lane : wave)
    if (lane && lane->call->get<int>(1) != first_of(wave)->call->get<int>(1)) fault(LAUNCH_FAILURE, "readlane diverges");
  exchange<by_number, 0>(wave);
}

static void vote(const Wave& wave) {
  uint64_t votes = 0;
  for (size_t i = 0; i < wave.size(); ++i) votes |= uint64_t(wave[i] && wave[i]->call->get<bool>(0)) << i;
  for (Lane* lane : wave)
    if (lane) lane->call->give(votes);
}

WAVE_MODEL(ds_bpermute, exchange<by_address, 1>, by_address)
WAVE_MODEL(ds_swizzle, exchange<by_masks, 0>, by_masks)
WAVE_MODEL(permlanex16, exchange<from_other_row, 1>, from_other_row)
WAVE_MODEL(update_dpp, move_by_control, by_control)
WAVE_MODEL(readlane, read_lane, by_number)
WAVE_MODEL(readfirstlane, read_first, 0)
WAVE_MODEL(ballot, vote, 0)
WAVE_MODEL(wave_barrier, [](const Wave&) {}, 0)

// Narrow floats, and the matrix instructions.

static double decode(unsigned bits, int exponent_bits, int fraction_bits) {
  const int top = (1 << exponent_bits) - 1, exponent = bits >> fraction_bits & top, one = 1 << fraction_bits;
  const int fraction = bits & (one - 1);
  double value = std::ldexp(fraction + (exponent ? one : 0), std::max(exponent, 1) - top / 2 - fraction_bits);
  if (exponent == top && exponent_bits > 4) value = fraction ? NAN : INFINITY;
  if (exponent == top && exponent_bits == 4 && fraction == 7) value = NAN;
  return bits >> (exponent_bits + fraction_bits) & 1 ? -value : value;
}

MODEL(cvt_f32_fp8) { call.give<float>(decode(call.get<uint8_t>(0, call.get<int>(1)), 4, 3)); }
MODEL(cvt_f32_bf8) { call.give<float>(decode(call.get<uint8_t>(0, call.get<int>(1)), 5, 2)); }

extern "C" float __truncsfbf2(float value) {  // The result is the low half of a vector register.
  uint32_t bits;
  memcpy(&bits, &value, 4);
  bits = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  memcpy(&value, &bits, 4);
  return value;
}

using Reader = double (*)(const Call&, int slot, int index);

// `types` is the end of the intrinsic's name, from the type of this operand on.
static Reader reader(std::string types) {
  auto is = [&](const char* name) { return types.rfind(name, 0) == 0; };
  if (is("f16")) return [](const Call& c, int s, int i) { return decode(c.get<uint16_t>(s, i), 5, 10); };
  if (is("bf16")) return [](const Call& c, int s, int i) { return decode(c.get<uint16_t>(s, i), 8, 7); };
  if (is("fp8")) return [](const Call& c, int s, int i) { return decode(c.get<uint8_t>(s, i), 4, 3); };
  if (is("bf8")) return [](const Call& c, int s, int i) { return decode(c.get<uint8_t>(s, i), 5, 2); };
  if (is("xf32")) return [](const Call& c, int s, int i) { return decode(c.get<uint32_t>(s, i) >> 13, 8, 10); };
  if (is("f32")) return [](const Call& c, int s, int i) -> double { return c.get<float>(s, i); };
  if (is("f64")) return [](const Call& c, int s, int i) { return c.get<double>(s, i); };
  if (is("i8")) return [](const Call& c, int s, int i) -> double { return c.get<int8_t>(s, i); };
  if (is("iu8"))
    return [](const Call& c, int s, int i) -> double { return c.get<bool>(s - 1) ? c.get<int8_t>(s, i) : c.get<uint8_t>(s, i); };
  fault(LAUNCH_FAILURE, "no model for operands of " + types);
}

// The name is `ARCH KIND.RESULT.MxNxK` and then the types.
static void multiply(const Wave& wave) {
  if (std::count(wave.begin(), wave.end(), nullptr)) fault(LAUNCH_FAILURE, "a matrix instruction lacks some lanes");
  char arch[16], kind[5], result[4];
  int size, depth, end;
  sscanf(wave[0]->name, "%15s %4s.%3s.%*dx%dx%d%n", arch, kind, result, &size, &depth, &end);
  std::string types = wave[0]->name + end + (wave[0]->name[end] == '.');
  const bool wmma = kind[0] == 'w', rdna3 = !strncmp(arch, "gfx11", 5), flags = types.rfind("iu8", 0) == 0;
  const bool eight_bits = types.rfind("fp8", 0) == 0 || types.rfind("bf8", 0) == 0;
  if (eight_bits && !strcmp(arch, "gfx942")) fault(LAUNCH_FAILURE, "gfx942 reads these bytes as fnuz");
  const Reader read[] = {reader(types), reader(eight_bits ? types.substr(4) : types)};
  const int slots[] = {flags ? 1 : 0, flags ? 3 : 1, flags ? 4 : 2}, groups = wave.size() / size;
  const int held = rdna3 ? depth : depth / groups;
  static double operands[2][32][64];
  for (int side : {0, 1})
    for (size_t lane = 0; lane < wave.size(); ++lane)
      for (int i = 0; i < held; ++i) {
        const double value = read[side](*wave[lane]->call, slots[side], i);
        double& cell = operands[side][lane % size][(lane / size * held + i) % depth];
        if (rdna3 && lane >= 16 && memcmp(&cell, &value, 8)) fault(LAUNCH_FAILURE, "the halves of a wave differ");
        cell = value;
      }
  for (size_t lane = 0; lane < wave.size(); ++lane)
    for (int i = 0, group = lane / size; i < size / groups; ++i) {
      const bool doubles = result[1] == '6';
      const int row = rdna3 || doubles ? groups * i + group : wmma ? 8 * group + i : i / 4 * 8 + 4 * group + i % 4;
      double sum = 0;
      for (int k = 0; k < depth; ++k) sum += operands[0][row][k] * operands[1][lane % size][k];
      Call& call = *wave[lane]->call;
      if (result[0] == 'i') call.give<uint32_t>(call.get<uint32_t>(slots[2], i) + int64_t(sum), i);
      else if (doubles) call.give(call.get<double>(slots[2], i) + sum, i);
      else call.give<float>(call.get<float>(slots[2], i) + sum, i);
    }
}

WAVE_MODEL(mfma, multiply, 0)
WAVE_MODEL(wmma, multiply, 0)

// Memory.

// A resource is just its base. Its extent must lie between these two, and no access may.
constexpr uint32_t WITHIN = 0x7FFF0000, BEYOND = 0x80000000;

MODEL(make_buffer_rsrc) {
  const uint32_t extent = call.get<uint32_t>(2);
  if (call.get<uint16_t>(1) || extent < WITHIN || extent >= BEYOND) fault(LAUNCH_FAILURE, "no model of this resource");
  call.give(call.get<char*>(0));
}

MODEL(raw_ptr_buffer_load) {
  const uint64_t offset = call.get<uint32_t>(1);
  if (offset >= BEYOND) memset(call.slots[7], 0, result_bytes);
  else if (offset + call.get<uint32_t>(2) + result_bytes > WITHIN) fault(ILLEGAL_ADDRESS, "a load near a resource's end");
  else memcpy(call.slots[7], call.get<char*>(0) + offset + call.get<uint32_t>(2), result_bytes);
}

// The bytes land at the next wait.
static void load_directly(const Wave& wave) {
  char* start = first_of(wave)->call->get<char*>(1);
  for (size_t i = 0; i < wave.size(); ++i)
    if (wave[i]) {
      const int size = wave[i]->call->get<int>(2);
      DirectLoad load{start + i * size, {}, size};
      memcpy(load.data, wave[i]->call->get<char*>(0), size);
      wave[i]->loads.push_back(load);
    }
}

WAVE_MODEL(global_load_lds, load_directly, 0)

MODEL(s_waitcnt) {
  if (call.get<int>(0) & 0xC00F) return;
  for (const DirectLoad& load : current->loads) memcpy(load.dest, load.data, load.size);
  current->loads.clear();
}

// Arithmetic, as OCML and fast math use it. The single-precision forms flush subnormals.

static float flushed(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.f, value) : value; }

#define ARITHMETIC(family, formula)                                                                \
  MODEL(family) {                                                                                  \
    const double x = result_bytes == 8 ? call.get<double>(0) : flushed(call.get<float>(0));        \
    result_bytes == 8 ? call.give<double>(formula) : call.give(flushed(formula));                  \
  }

ARITHMETIC(rcp, 1 / x)
ARITHMETIC(rsq, 1 / std::sqrt(x))
ARITHMETIC(sqrt, std::sqrt(x))
ARITHMETIC(exp2, std::exp2(x))
ARITHMETIC(log, std::log2(x))

// 53 bits of 2 / pi, from a place that depends on the exponent. The harness computes the bits.
extern "C" {
unsigned char standin_two_over_pi[160];
}

MODEL(trig_preop) {
  const int exponent = call.get<uint64_t>(0) >> 52 & 0x7FF;
  const int shift = 53 * (call.get<int>(1) & 31) + std::max(exponent - 1077, 0);
  uint64_t digits = 0;
  for (int bit = shift; bit < shift + 53; ++bit)
    digits = digits << 1 | (bit < 1201 && standin_two_over_pi[bit / 8] >> (7 - bit % 8) & 1);
  call.give(std::ldexp(double(digits), -53 - shift + 128 * (exponent >= 1968)));
}

// printf, which clang turns into these calls of OCKL.

static uint64_t print_if(bool last) {
  if (!last) return 0;
  const std::string& format = current->strings[0];
  size_t string = 1, number = 0;
  for (size_t i = 0; i < format.size(); ++i) {
    if (format[i] != '%' || format[++i] == '%') {
      putchar(format[i]);
      continue;
    }
    i = format.find_first_not_of('l', i);
    double real;
    if (format[i] == 's') fputs(current->strings[string++].c_str(), stdout);
    else if (format[i] == 'g') memcpy(&real, &current->numbers[number++], 8), printf("%g", real);
    else printf(format[i] == 'd' ? "%ld" : "%lu", current->numbers[number++]);
  }
  return fflush(stdout);
}

extern "C" uint64_t __ockl_printf_begin(uint64_t) { return current->strings.clear(), current->numbers.clear(), 0; }

extern "C" uint64_t __ockl_printf_append_string_n(uint64_t, const char* text, uint64_t, int last) {
  return current->strings.push_back(text), print_if(last);
}

extern "C" uint64_t __ockl_printf_append_args(uint64_t, int count, uint64_t a, uint64_t b, uint64_t c, uint64_t d,
                                              uint64_t e, uint64_t f, uint64_t g, int last) {
  const uint64_t values[] = {a, b, c, d, e, f, g};
  return current->numbers.insert(current->numbers.end(), values, values + count), print_if(last);
}
