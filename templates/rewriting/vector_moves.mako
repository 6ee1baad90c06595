## Loads or stores lanes that lie `stride` elements apart. The pointer is at the first lane.
##
## `load` reads nothing past its last lane. `load_pixels` may read all channels of its pixels, of
## which `channel` is its own. `store` takes a vector for each channel.
##
## PoCL's vload and vstore go element by element, so x86 gets packed structs. NVIDIA does the same
## with narrow numbers, so other devices get aligned words where the address allows.
<%
    vector = f"{element}{lanes}"
    # The first and the last element that may be read.
    low, high = sorted([0, stride * (lanes - 1)])
    if job == "load_pixels":
        low, high = -channel, stride * lanes - 1 - channel
    # The elements in the widest word.
    word = min(lanes, 16 // itemsize)
    has_words = space == "global" and itemsize < 4 and word * itemsize >= 4 and stride > 0 and channel < word

    def unaligned(c_type, pointer):
        const = "" if job == "store" else "const "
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
        """The lanes, from the variables `piece0` and so on, or else from memory."""
        held = {}
        for number, (start, length) in enumerate(pieces):
            held |= {start + i: f"piece{number}.s{i:x}" for i in range(length)}
        places = (stride * lane for lane in range(lanes))
        return f"({vector})({', '.join(held.get(place, f'from[{place}]') for place in places)})"

    def interleaved(start, length):
        values = (f"value{at % stride}.s{at // stride:x}" for at in range(start, start + length))
        return f"({element}{length})({', '.join(values)})"

    def listed(numbers):
        return ", ".join(map(str, numbers))
%>\
__attribute__((always_inline))
% if job == "store":
void ${name}(${"".join(f"{vector} value{number}, " for number in range(stride))}__${space} ${element} *to)
{
#ifdef __x86_64__
  % if stride == 1:
    ${unaligned(vector, "to")} = value0;
  % else:
    // LLVM knows this form of an interleaved store. Any other takes three times as long.
    typedef ${element} pixels __attribute__((ext_vector_type(${stride * lanes})));
    ${unaligned("pixels", "to")} = __builtin_shufflevector(
        __builtin_shufflevector(value0, value1, ${listed(range(2 * lanes))}),
        __builtin_shufflevector(value${min(2, stride - 1)}, value${stride - 1}, ${listed(range(2 * lanes))}),
        ${listed(at % stride * lanes + at // stride for at in range(stride * lanes))});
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
  % for number in range(stride):
    vstore${lanes}(${"value0" if stride == 1 else interleaved(number * lanes, lanes)}, ${number}, to);
  % endfor
#endif
}
% else:
${vector} ${name}(__${space} const ${element} *from)
{
#ifdef __x86_64__
  % if stride == 1:
    return ${unaligned(vector, "from")};
  % elif job == "load_pixels" and itemsize == 1 and stride in (2, 4):
    // Each pixel is one number, which all channels share.
    return CONVERT(${unaligned(f"{'ushort' if stride == 2 else 'uint'}{lanes}", f"from + {low}")} >> ${8 * channel}, ${vector});
  % elif job == "load_pixels" and itemsize == 1 and stride == 3:
<% padded = (3 * lane + min(byte, 2) for lane in range(lanes) for byte in range(4)) %>\
    // Each pixel becomes one number, which all channels share.
    typedef uchar bytes __attribute__((ext_vector_type(${2 * lanes})));
    const bytes first = ${unaligned("bytes", f"from + {low}")};
    const bytes last = ${unaligned("bytes", f"from + {low + lanes}")};
    const uint${lanes} pixels = __builtin_astype(__builtin_shufflevector(first, last,
        ${listed(at if at < 3 * lanes // 2 else at + lanes for at in padded)}), uint${lanes});
    return CONVERT(pixels >> ${8 * channel}, ${vector});
  % else:
<% pieces = [(min(start, high + 1 - lanes), lanes) for start in range(low, high + 1, lanes)] %>\
    % for number, (start, _) in enumerate(pieces):
    const ${vector} piece${number} = ${unaligned(vector, f"from + {start}")};
    % endfor
    return ${picked(pieces)};
  % endif
#else
  % if has_words:
## The first word starts `channel` elements early. That is inside the buffer, because the word holds
## the first lane, and both the word and the buffer are aligned.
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
% endif
