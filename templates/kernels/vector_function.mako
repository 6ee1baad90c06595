## Defines `name`, which takes the place of a function of vectors that is not trusted.
## If it is guarded, the driver's function gets only plain values, and the others go one by one.
<%
    names, result = "abc"[: len(function.parameters)], f"{function.result}{lanes}"
    parameters = ", ".join(f"{own}{lanes} {each}" for own, each in zip(function.parameters, names))
    alone = lambda lane: f"{function.name}({', '.join(f'{each}.s{lane:x}' for each in names)})"
%>\
% if function.is_guarded:
<% mask = f"{'long' if function.result == 'double' else 'int'}{lanes}" %>\
__attribute__((noinline))
${result} ${name}_mended(${result} result, ${mask} is_plain, ${parameters})
{
  % for lane in range(lanes):
    if (!is_plain.s${f"{lane:x}"})
        result.s${f"{lane:x}"} = ${alone(lane)};
  % endfor
    return result;
}

% endif
__attribute__((always_inline))
${result} ${name}(${parameters})
{
% if function.is_guarded:
    const ${result} least = 0x1p-30f, most = 0x1p20f, one = 1;
    const ${mask} is_plain = ${" & ".join(f"(fabs({each}) > least) & (fabs({each}) < most)" for each in names)};
    const ${result} result = ${function.name}(${", ".join(f"is_plain ? {each} : one" for each in names)});
    return all(is_plain) ? result : ${name}_mended(result, is_plain, ${", ".join(names)});
% else:
    return (${result})(${", ".join(map(alone, range(lanes)))});
% endif
}

