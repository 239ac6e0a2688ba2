// What Inductor's CPU kernels need.

// Torch includes the intrinsics of every x86 extension there is, which g++ takes a quarter of a second to parse. These
// are the ones that a target can have. The macros keep the headers that would bring the others from being read.
#define _X86INTRIN_H_INCLUDED
#define _X86GPRINTRIN_H_INCLUDED
#define _IMMINTRIN_H_INCLUDED
#include <ia32intrin.h>
#include <bmiintrin.h>
#include <bmi2intrin.h>
#include <lzcntintrin.h>
#include <smmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#include <f16cintrin.h>
#include <fmaintrin.h>
#ifdef __AVX512F__
#include <avx512fintrin.h>
#include <avx512cdintrin.h>
#include <avx512vlintrin.h>
#include <avx512bwintrin.h>
#include <avx512dqintrin.h>
#include <avx512vlbwintrin.h>
#include <avx512vldqintrin.h>
#endif

#include <torch/csrc/inductor/cpp_prefix.h>
