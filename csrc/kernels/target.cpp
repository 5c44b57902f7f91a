// All the kernels of one target. The build compiles this file once for each, with NF_TARGET and its flags.
#include "decoding/step.h"
#include "gemm/dispatch.h"
#include "kernels/cast.h"
#include "kernels/dequantize.h"
#include "kernels/gptq.h"
#include "kernels/quantize.h"
#include "kernels/tensor_scale.h"
#include "targets.h"

namespace narrowfloat::NF_TARGET {

extern const Target target = {NF_QUOTE(NF_TARGET), encode,     decode, repack,      tensor_scales, quantize,
                              dequantize,          gptq_panel, matmul, kernel_name, decode_token,  build_head_screen,
                              apply_head};

}  // namespace narrowfloat::NF_TARGET
