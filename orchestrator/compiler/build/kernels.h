// What Inductor's CPU kernels need.
#include <torch/csrc/inductor/cpp_prefix.h>
