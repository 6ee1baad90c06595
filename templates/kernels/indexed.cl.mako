## A plain kernel, with one work-item for each element. The rewriter makes its variants.
<%namespace name="cl" file="shared.mako"/>\
<%namespace name="lines" file="lines.mako"/>\
<%
    from math import prod

    size = {name: f"{name}_size_value" for name in line.index}
    channels = dict(line.addressing.channels).get(f"{line.index[-1]}_size")
    outer = [*line.index]
    if channels:
        size[outer.pop()] = str(channels)
    # The coordinates that the grid's x, y and z stand for.
    on_grid = [names for names in (outer[-1:], outer[-2:-1], outer[:-2]) if names]

    def position(name, channel=None):
        """Of the element in an array. The last axis has the lowest bit of `repeats`."""
        repeats = context.get(f"{name}_repeats", 0)
        text = ""
        for axis, coordinate in enumerate(line.index):
            if repeats & 2 ** (len(line.index) - 1 - axis):
                continue
            if text:
                is_stated = channel is not None and coordinate not in outer
                text = f"({text}) * {size[coordinate]} + {channel if is_stated else coordinate + '_index'}"
            else:
                text = f"{'(long)' if line.addressing.is_huge else ''}{coordinate}_index"
        return text or "0"
%>\
${lines.functions(1)}
__kernel void elementwise(${lines.parameters(line.arrays)})
{
% for axis in range(len(on_grid), min(len(line.index), 3)):
    if (get_global_id(${axis}) >= 1)
        return;
% endfor
<% loops = 0 %>\
% for axis, names in enumerate(on_grid):
<% item, end = "_".join([*names, "index"]), " * ".join(size[name] for name in names) %>\
  % if axis and (is_tall or prod(context[f"{name}_size"] for name in names) > most_groups):
<% loops += 1 %>\
    for (int ${item} = get_global_id(${axis}); ${item} < ${end}; ${item} += get_global_size(${axis})) {
  % else:
    const int ${item} = get_global_id(${axis});
    if (${item} >= ${end})
        ${"continue" if loops else "return"};
  % endif
  % if len(names) > 1:
    % for at, name in enumerate(names):
    const int ${name}_index = ${" / ".join([item, *(size[later] for later in names[at + 1 :])])} % ${size[name]};
    % endfor
  % endif
% endfor
% if channels:
  % for name in line.outputs:
    ${lines.type_of(name)} ${", ".join(f"{name}_channel{channel}" for channel in range(channels))};
  % endfor
  % for channel in range(channels):
    {
        const int ${line.index[-1]}_index = ${channel};
${cl.indent(lines.run(1, lambda tap: f"{tap.array}_array[{position(tap.array)}]"), 2)}\
    % for name in line.outputs:
        ${name}_channel${channel} = ${name}_new;
    % endfor
    }
  % endfor
  % for name in line.outputs:
    % for channel in range(channels):
    ${name}_array[${position(name, channel)}] = ${name}_channel${channel};
    % endfor
  % endfor
% else:
${cl.indent(lines.run(1, lambda tap: f"{tap.array}_array[{position(tap.array)}]"))}\
  % for name in line.outputs:
    ${name}_array[${position(name)}] = ${name}_new;
  % endfor
% endif
% for _ in range(loops):
    }
% endfor
}
