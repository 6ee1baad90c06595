## Writes two numbers for each macro: whether it is defined, and its value.
## The value is taken bit by bit in `#if`, where a macro that is no number does no harm.
__kernel void macro_values(__global long *answers)
{
% for place, name in enumerate(names):
#ifdef ${name}
    answers[${2 * place}] = 1;
  % for bit in range(31):
#if (${name} + 0) & ${1 << bit}
    answers[${2 * place + 1}] |= ${1 << bit};
#endif
  % endfor
#endif
% endfor
}
