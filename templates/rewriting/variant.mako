## A source with rewritten kernels. space/source.py reads the line about the alignment.
<%!
    from tuner.rewriting.rewrites import ORDERS, REWRITES
    from tuner.text import counted, listed

    def grid_of(rewrites, rank):
        lengths = ["xyz"[axis] for axis in ORDERS[rewrites.swap_axes][:rank]]
        if rewrites.split_sum > 1:
            lengths[0] += f" * {rewrites.split_sum}"
        return [f"ceil({x} / {n})" if n > 1 else x for x, n in zip(lengths, rewrites.items)]
%>\
// Rewritten by cltune. Buffers must be aligned to ${alignment} bytes.
% for name, variant in variants.items():
<% rewrites, launch = variant.rewrites, variant.launch %>\
//
// ${name}: ${", ".join(filter(rewrites.uses, REWRITES))}. It is right if:
//   - no work-item uses what another writes, except across a barrier or through atomics,
  % if rewrites.changes_the_grid:
    % if launch.grid:
//   - it stands for the original on a grid of ${" x ".join(map(str, launch.grid))}, and has no global offset,
    % elif launch.keeps_groups:
//   - the original's local and global sizes are divided by ${" x ".join(map(str, rewrites.items[: launch.rank]))}, with no global offset,
    % else:
//   - you add ${counted(launch.rank, "int argument")} at the end: your old global size ${listed("xyz"[: launch.rank])},
//   - you launch it with the global size (${", ".join(grid_of(rewrites, launch.rank))}), rounded up to a multiple of the new local size, and no global offset,
    % endif
  % endif
  % if rewrites.constant_sizes:
//   - the arguments whose names end in _unused would have the values of the constants below,
  % endif
  % if rewrites.vector_loop > 1 or rewrites.split_sum > 1:
//   - you accept that its sums are added in another order, and round differently,
  % endif
//   - and no buffer that it writes overlaps another argument.
  % for first, second in aliases[name]:
//     But ${first} and ${second} may be the same buffer.
  % endfor
% endfor
% for name in expanded_macros:
#undef ${name}
% endfor
% for name in unknown_macros:
#ifdef ${name}
#error "It was rewritten for a compiler without ${name}."
#endif
% endfor

${code}\
