## One of the functions that vectorised code calls. `job` says which.
<%
    vector, mask = f"{element}{lanes}", f"int{lanes}"
    # Lane i is `stride` * i elements from the pointer.
    places = [stride * lane for lane in range(lanes)]
    # The first and the last element that may be read.
    low, high = min(places), max(places)
    if job == "load_pixels":
        low, high = -channel, stride * lanes - 1 - channel
    # NVIDIA moves narrow numbers one by one, unless it is told that they form aligned words.
    word = min(lanes, 16 // itemsize)
    has_words = space == "global" and itemsize < 4 and word * itemsize >= 4 and stride > 0 and channel < word

    def packed(pointer, const="", c_type=vector):
        return f"((__{space} {const}struct __attribute__((packed)) {{ {c_type} all; }} *)({pointer}))->all"

    def words(count):
        """The start and the length of the widest aligned pieces in so many elements."""
        start, length = 0, word
        while length * itemsize >= 4:
            if start + length <= count:
                yield start, length
                start += length
            else:
                length //= 2

    def picked(pieces):
        """The vector, from the variables `piece0` and so on, or else from memory."""
        held = {start + i: f"piece{n}.s{i:x}" for n, (start, length) in enumerate(pieces) for i in range(length)}
        return f"({vector})({', '.join(held.get(place, f'from[{place}]') for place in places)})"

    def interleaved(start, length):
        values = (f"value{at % stride}.s{at // stride:x}" for at in range(start, start + length))
        return f"({element}{length})({', '.join(values)})"
%>\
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
## PoCL's vload and vstore go element by element. A stencil then takes twice as long.
## No piece reaches past `high`. An aligned one may start before the first, but not before
## the buffer, which is aligned too.
% elif job in ("load", "load_pixels"):
__attribute__((always_inline))
${vector} ${name}(__${space} const ${element} *from)
{
#ifdef __x86_64__
  % if stride == 1:
    return ${packed("from", "const ")};
  % elif job == "load_pixels" and itemsize == 1 and stride <= 4:
    // Each pixel becomes one number, which all channels share.
<% pixels = f"{'ushort' if stride == 2 else 'uint'}{lanes}" %>\
    % if stride == 3:
<% bytes_of_pixels = (3 * lane + min(at, 2) for lane in range(lanes) for at in range(4)) %>\
    typedef uchar bytes __attribute__((ext_vector_type(${2 * lanes})));
    const bytes first = ${packed(f"from + {low}", "const ", "bytes")};
    const bytes last = ${packed(f"from + {low + lanes}", "const ", "bytes")};
    const ${pixels} pixels = __builtin_astype(__builtin_shufflevector(first, last,
        ${", ".join(str(at if at < 3 * lanes // 2 else at + lanes) for at in bytes_of_pixels)}), ${pixels});
    % else:
    const ${pixels} pixels = ${packed(f"from + {low}", "const ", pixels)};
    % endif
    return CONVERT(pixels >> ${8 * channel}, ${vector});
  % else:
<% pieces = [(min(start, high + 1 - lanes), lanes) for start in range(low, high + 1, lanes)] %>\
    % for number, (start, _) in enumerate(pieces):
    const ${vector} piece${number} = ${packed(f"from + {start}", "const ")};
    % endfor
    return ${picked(pieces)};
  % endif
#else
  % if has_words:
<% pieces = [(start - channel, length) for start, length in words(channel + high + 1)] %>\
    if ((size_t)from % ${word * itemsize} == ${channel * itemsize}) {
    % for number, (start, length) in enumerate(pieces):
        const ${element}${length} piece${number} = *(__global const ${element}${length} *)(from + ${start});
    % endfor
        return ${picked(pieces)};
    }
  % endif
    return ${f"vload{lanes}(0, from)" if stride == 1 else picked([])};
#endif
}
## It takes up to four vectors, and stores their lanes in turn.
% elif job == "store":
<% parts = ["value0"] if stride == 1 else [interleaved(part * lanes, lanes) for part in range(stride)] %>\
__attribute__((always_inline))
void ${name}(${"".join(f"{vector} value{number}, " for number in range(stride))}__${space} ${element} *to)
{
#ifdef __x86_64__
  % if stride == 1:
    ${packed("to")} = value0;
  % else:
    // LLVM knows this form of an interleaved store. Any other takes three times as long.
    typedef ${element} pixels __attribute__((ext_vector_type(${stride * lanes})));
    ${packed("to", c_type="pixels")} = __builtin_shufflevector(
    % for pair in ((0, 1), (min(2, stride - 1), stride - 1)):
        __builtin_shufflevector(value${pair[0]}, value${pair[1]}, ${", ".join(map(str, range(2 * lanes)))}),
    % endfor
        ${", ".join(str(at % stride * lanes + at // stride) for at in range(stride * lanes))});
  % endif
#else
  % if has_words:
    if ((size_t)to % ${word * itemsize} == 0) {
    % for start, length in words(stride * lanes):
        *(__global ${element}${length} *)(to + ${start}) = ${interleaved(start, length)};
    % endfor
        return;
    }
  % endif
  % for number, part in enumerate(parts):
    vstore${lanes}(${part}, ${number}, to);
  % endfor
#endif
}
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
