## Calls one function on numbers, and on vectors of each width. Each has its own row of `results`.
## A test such as `isnan` gives -1 in the true lanes of a vector, and 1 for a number.
<%
    names, result, most = "abc"[: len(function.parameters)], function.result, max(widths)
    parameters = ", ".join(f"__global const {own} *{name}" for own, name in zip(function.parameters, names))
%>\
% if "double" in (result, *function.parameters):
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
% endif
% for lanes in widths if function.is_guarded else ():
${function.stand_in(lanes)[1]}\
% endfor
__kernel void test(${parameters}, __global ${result} *results)
{
    const int first = get_global_id(0) * ${most}, count = get_global_size(0) * ${most};
    #pragma unroll 1
    for (int i = first; i < first + ${most}; i++)
        results[i] = ${function.name}(${", ".join(f"{name}[i]" for name in names)});
% for row, lanes in enumerate(widths, 1):
<%
    called = function.stand_in(lanes)[0] if function.is_guarded else function.vector_name(lanes)
    value = f"{called}({', '.join(f'vload{lanes}(0, {name} + i)' for name in names)})"
%>\
    #pragma unroll 1
    for (int i = first; i < first + ${most}; i += ${lanes})
        vstore${lanes}(${f"-convert_int{lanes}({value})" if is_a_test else value}, 0, results + ${row} * count + i);
% endfor
}
