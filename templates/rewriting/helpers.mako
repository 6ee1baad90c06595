<%namespace name="cl" file="/kernels/shared.mako"/>\
${cl.converter()}

% for function in functions:
${function.rstrip()}

% endfor
