// The parts of the C and C++ libraries that nvcc gives device code and NVRTC does not.
// The integer types are those that libcu++ declares under NVRTC, so that the two can be mixed.
#ifndef ANABRANCH_PRELUDE
#define ANABRANCH_PRELUDE

#define ANABRANCH_INTEGERS(bits, type, fast)                                                       \
    typedef signed type int##bits##_t, int_least##bits##_t;                                        \
    typedef unsigned type uint##bits##_t, uint_least##bits##_t;                                    \
    typedef signed fast int_fast##bits##_t;                                                        \
    typedef unsigned fast uint_fast##bits##_t;                                                     \
    namespace std {                                                                                \
    using ::int##bits##_t;                                                                         \
    using ::int_fast##bits##_t;                                                                    \
    using ::int_least##bits##_t;                                                                   \
    using ::uint##bits##_t;                                                                        \
    using ::uint_fast##bits##_t;                                                                   \
    using ::uint_least##bits##_t;                                                                  \
    }
ANABRANCH_INTEGERS(8, char, char)
ANABRANCH_INTEGERS(16, short, short)
ANABRANCH_INTEGERS(32, int, int)
ANABRANCH_INTEGERS(64, long long, long long)
#undef ANABRANCH_INTEGERS

typedef int64_t intptr_t, intmax_t;
typedef uint64_t uintptr_t, uintmax_t;
typedef decltype((char*)0 - (char*)0) ptrdiff_t, ssize_t;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

#define CHAR_BIT 8
#define SCHAR_MAX 127
#define SCHAR_MIN (-128)
#define UCHAR_MAX 255
#define CHAR_MAX ((char)-1 < 0 ? SCHAR_MAX : UCHAR_MAX)
#define CHAR_MIN ((char)-1 < 0 ? SCHAR_MIN : 0)
#define SHRT_MAX 0x7fff
#define SHRT_MIN (-SHRT_MAX - 1)
#define USHRT_MAX 0xffff
#define INT_MAX 0x7fffffff
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xffffffff
#define ULONG_MAX (~0UL)
#define LONG_MAX ((long)(ULONG_MAX >> 1))
#define LONG_MIN (-LONG_MAX - 1)
#define LLONG_MAX 0x7fffffffffffffffLL
#define LLONG_MIN (-LLONG_MAX - 1)
#define ULLONG_MAX 0xffffffffffffffffULL

#define INT8_MIN SCHAR_MIN
#define INT8_MAX SCHAR_MAX
#define UINT8_MAX UCHAR_MAX
#define INT16_MIN SHRT_MIN
#define INT16_MAX SHRT_MAX
#define UINT16_MAX USHRT_MAX
#define INT32_MIN INT_MIN
#define INT32_MAX INT_MAX
#define UINT32_MAX UINT_MAX
#define INT64_MIN LLONG_MIN
#define INT64_MAX LLONG_MAX
#define UINT64_MAX ULLONG_MAX
#define INTPTR_MIN INT64_MIN
#define INTPTR_MAX INT64_MAX
#define UINTPTR_MAX UINT64_MAX
#define PTRDIFF_MIN INT64_MIN
#define PTRDIFF_MAX INT64_MAX
#define SIZE_MAX UINT64_MAX
#define INT8_C(x) x
#define INT16_C(x) x
#define INT32_C(x) x
#define INT64_C(x) x##LL
#define UINT8_C(x) x
#define UINT16_C(x) x
#define UINT32_C(x) x##U
#define UINT64_C(x) x##ULL

#define FLT_RADIX 2
#define FLT_MANT_DIG 24
#define FLT_DIG 6
#define FLT_MIN_EXP (-125)
#define FLT_MAX_EXP 128
#define FLT_EPSILON 1.1920928955078125e-7F
#define FLT_TRUE_MIN 1.401298464324817e-45F
#define FLT_MIN 1.1754943508222875e-38F
#define FLT_MAX 3.4028234663852886e+38F
#define DBL_MANT_DIG 53
#define DBL_DIG 15
#define DBL_MIN_EXP (-1021)
#define DBL_MAX_EXP 1024
#define DBL_EPSILON 2.220446049250313e-16
#define DBL_TRUE_MIN 4.9406564584124654e-324
#define DBL_MIN 2.2250738585072014e-308
#define DBL_MAX 1.7976931348623157e+308

// NVRTC has no built-in for these, but folds the divisions into constants.
#define INFINITY (1.0f / 0.0f)
#define HUGE_VALF (1.0f / 0.0f)
#define HUGE_VAL (1.0 / 0.0)
// Only in a constant expression is this division folded. At run time its sign would be unspecified.
constexpr float __anabranch_nan = -(0.0f / 0.0f);
#define NAN (+__anabranch_nan)
#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476

#ifndef offsetof
#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))
#endif

namespace std {
using ::intmax_t, ::intptr_t, ::ptrdiff_t, ::size_t, ::uintmax_t, ::uintptr_t;
using nullptr_t = decltype(nullptr);
using ::free, ::malloc, ::memcpy, ::memset, ::printf;
using ::abs, ::labs, ::llabs, ::fabs, ::fmax, ::fmin, ::fdim, ::fma, ::fmod, ::remainder, ::remquo;
using ::exp, ::exp2, ::expm1, ::log, ::log2, ::log10, ::log1p, ::logb, ::ilogb;
using ::pow, ::sqrt, ::cbrt, ::hypot, ::erf, ::erfc, ::lgamma, ::tgamma;
using ::sin, ::cos, ::tan, ::asin, ::acos, ::atan, ::atan2;
using ::sinh, ::cosh, ::tanh, ::asinh, ::acosh, ::atanh;
using ::ceil, ::floor, ::trunc, ::round, ::lround, ::llround, ::rint, ::lrint, ::llrint, ::nearbyint;
using ::frexp, ::ldexp, ::modf, ::scalbn, ::nextafter, ::copysign;
using ::isfinite, ::isinf, ::isnan, ::signbit;
using ::fabsf, ::fmaxf, ::fminf, ::fmaf, ::fmodf, ::expf, ::exp2f, ::logf, ::log2f, ::powf, ::sqrtf;
using ::sinf, ::cosf, ::tanf, ::tanhf, ::erff, ::ceilf, ::floorf, ::truncf, ::roundf;
} // namespace std

#endif
