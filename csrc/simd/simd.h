// The vector layer of the target named by NF_TARGET, which is also the namespace of everything built on it.
//
// Arithmetic, comparisons and selection are the compiler's vector extensions (vector.h). A target's own header adds
// what compilers do badly from those, mostly changes of lane width. baseline.h says what each function means.
//
// Nothing built on this may call an inline function or a template from outside the target's namespace, which rules out
// the standard library: the linker would keep one target's copy for all.
#pragma once

#define NF_QUOTE_TOKENS(tokens) #tokens
#define NF_QUOTE(tokens) NF_QUOTE_TOKENS(tokens)

#include NF_QUOTE(NF_TARGET.h)
