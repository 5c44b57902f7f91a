// All the kernels of one target. The build compiles this file once for each, with NF_TARGET and its flags.
#include "decoding/step.h"
#include "gemm/dispatch.h"
#include "kernels/cast.h"
#include "kernels/dequantize.h"
#include "kernels/gptq.h"
#include "kernels/quantize.h"
#include "kernels/tensor_scale.h"
#include "targets.h"

#if NF_HAS_BFLOAT16
#include "simd/x86_bfloat16.h"
// The kernels use the instructions above.
#include "gemm/bfloat16/dispatch.h"
#endif

namespace narrowfloat::NF_TARGET {

extern constexpr Target target = {
    NF_QUOTE(NF_TARGET), encode, decode,      repack,       tensor_scales,     quantize,  dequantize,
    gptq_panel,          matmul, kernel_name, decode_token, build_head_screen, apply_head};

#if NF_HAS_BFLOAT16
extern constexpr Target bf16_target = with_bfloat16_gemm<PairDotEngine>(target, "avx512_bf16");
extern constexpr Target amx_target = with_bfloat16_gemm<TileEngine>(target, "amx");
#endif

}  // namespace narrowfloat::NF_TARGET
