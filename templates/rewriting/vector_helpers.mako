## One of the functions that vectorised code calls. `job` says which.
<% vector, mask = f"{element}{lanes}", f"int{lanes}" %>\
% if job in ("any", "all"):
__attribute__((always_inline))
int ${name}(${mask} lanes)
{
#if defined(__clang__) && __clang_major__ >= 15 && defined(__x86_64__)
    return __builtin_reduce_${"or" if job == "any" else "and"}(lanes) < 0;
#else
    return ${job}(lanes);
#endif
}
% elif job in ("load", "load_pixels", "store"):
<%include file="vector_moves.mako"/>\
% elif job == "gather":
__attribute__((noinline))
${vector} ${name}(__${space} const ${element} *from, ${index} index, ${mask} active)
{
    if (cltune_all_int${lanes}(active))
        return (${vector})(${", ".join(f"from[index.s{lane:x}]" for lane in range(lanes))});
    ${vector} value = 0;
  % for lane in (f"s{each:x}" for each in range(lanes)):
    if (active.${lane}) value.${lane} = from[index.${lane}];
  % endfor
    return value;
}
% else:
__attribute__((noinline))
void ${name}(${vector} value, __${space} ${element} *to, ${index} index, ${mask} active)
{
  % for lane in (f"s{each:x}" for each in range(lanes)):
    if (active.${lane}) to[index.${lane}] = value.${lane};
  % endfor
}
% endif
