<%namespace name="sums" file="sums.mako"/>\
// Multiplies a (m x k) by b (k x n)${", for each matrix of a stack" * (batch > 1)}.
% if a_transposed:
// Memory holds a's transpose (k x m).
% endif
% if b_transposed:
// Memory holds b's transpose (n x k).
% endif
${sums.types(dtype, vec)}
% if split_k:
// k is cut into parts of `span` steps. Each has its own sums, which `add_parts` adds.
typedef real result;

${sums.second_stage(dtype)}
% else:
typedef stored result;
% endif

% if family == "matvec":
<%include file="gemm_matvec.mako"/>\
% elif family == "vecmat":
<%include file="gemm_vecmat.mako"/>\
% elif family == "axpy":
<%include file="gemm_axpy.mako"/>\
% elif family == "small":
<%include file="gemm_small.mako"/>\
% elif family in ("mma", "wgmma"):
<%include file="gemm_matrix.mako"/>\
% elif local_tiles == "none":
<%include file="gemm_registers.mako"/>\
% else:
<%include file="gemm_local_tiles.mako"/>\
% endif
