<%namespace name="cl" file="shared.mako"/>\
<%namespace name="lines" file="lines.mako"/>\
<%namespace name="edges" file="borders.mako"/>\
<%!
    def label(*numbers):
        return "_".join(f"m{-n}" if n < 0 else str(n) for n in numbers)
%>\
<%
    plus, type_of, rank = cl.plus, lines.type_of, line.rank
    has_cval = borders[border] == "constant"
    aligned = rank == 1 or width % line.piece(vec) == 0
    # Every offset as (dz, dy, dx).
    offsets = {tap: (0, 0, *tap.offset)[-3:] for tap in line.taps}
    low, high = ([end(0, *(own[axis] for own in offsets.values())) for axis in range(3)] for end in (min, max))
    staged = [*dict.fromkeys(tap.array for tap in line.taps if any(tap.offset) and local_tile != "none")]
    # The offsets along x that the tile needs, for each row of each array.
    rows = {}
    for tap, (dz, dy, dx) in offsets.items():
        for ty in range(0 if tap.array in (*staged, *line.outputs) else tile_y):
            rows.setdefault((tap.array, dz, ty + dy), set()).add(dx)
    beside = lambda shifts: sorted({dx + i for dx in shifts for i in range(vec)} - {*range(vec)})
    dims = ", ".join(["depth", "height", "width"][-rank:])
    dim_parameters = ", ".join(f"int {name}" for name in dims.split(", "))

    def or_cval(name, indices, value, lanes=1, cval=None):
        outside = " || ".join(f"{index} < 0" for index in indices)
        return f"{outside} ? ({type_of(name, lanes)})(({type_of(name)}){cval or name + '_cval'}) : {value}" if has_cval else value

    def cval_parameter(name):
        if name in line.halves:
            return f"float {name}_float_cval"
        return f"{'int' if line.types[name].itemsize < 4 else type_of(name)} {name}_cval"

    def element(name, z, y, x):
        return f"{type_of(name)}_at({name}_array, {z}, {y}, {x}, {dims}, {name}_cval)"

    def vector(tap, ty):
        name, (dz, dy, dx) = tap.array, offsets[tap]
        if name in staged:
            return cl.load(vec, f"&{name}_tile[{dz - low[0]}][tile_y + {ty + dy - low[1]}][tile_x + {dx - low[2]}]")
        if name in line.outputs:
            return f"load_{type_of(name)}({name}_array + start{label(0, ty)} + x)"
        row = f"{name}_row{label(dz, ty + dy)}"
        if not (window and dx):
            return f"{row}_at{label(dx)}"
        lanes = (cl.lane(f"{row}_at0", i, vec) if 0 <= i < vec else f"{row}_at{label(i)}" for i in range(dx, dx + vec))
        return f"({type_of(name, vec)})({', '.join(lanes)})"
%>\
// Runs a line on each element and its neighbours.
//   vec = ${vec}: elements in a vector
//   group = ${group_x} x ${group_y}: work-items in a group
//   tile_y = ${tile_y}: rows for each work-item, which share their loads
//   window = ${window}: each element of a row is loaded once, and shifted in registers
//   local_tile = ${local_tile}: the group stages its elements in local memory
//   streaming = ${streaming}: stores bypass the caches, where the compiler can ask for that
${lines.functions(vec)}
#define BLOCK_W ${group_x * vec}
#define BLOCK_H ${group_y * tile_y}

${edges.resolver(borders[border])}

// The index of a row's first element.${" It is negative for a row outside the array." * has_cval}
long row_start(int z, int y, ${dim_parameters})
{
% if rank == 1:
    return 0;
% elif rank == 2:
    return (long)resolve(y, height) * width;
% else:
    const int layer = resolve(z, depth), row = resolve(y, height);
    return ${"(layer | row) < 0 ? -1 : " * has_cval}((long)layer * height + row) * width;
% endif
}

% for kind, name in {type_of(name): name for name in line.inputs}.items():
${kind} ${kind}_at(__global const ${kind} *array, int z, int y, int x, ${dim_parameters}, ${kind} cval)
{
    const long start = row_start(z, y, ${dims});
    const int column = resolve(x, width);
    return ${or_cval(name, ["start", "column"], "array[start + column]", cval="cval")};
}

% endfor
${lines.readers(line.inputs, vec, aligned)}\
${lines.writers(vec, aligned, streaming)}\
__kernel __attribute__((reqd_work_group_size(${group_x}, ${group_y}, 1)))
void stencil(${lines.parameters(line.arrays)},
             ${"".join(f"{cval_parameter(name)}, " for name in line.inputs)}${dim_parameters})
{
% for name in line.inputs:
  % if name in line.halves:
    const ushort ${name}_cval = cltune_pack_half(${name}_float_cval);
  % endif
% endfor
% if rank == 1:
    const int height = 1, z = 0, block_y = 0, block_x = get_group_id(0) * BLOCK_W;
% else:
    // Groups are numbered along x alone, because NVIDIA allows few along the other axes.
    const uint across = (width + BLOCK_W - 1) / BLOCK_W, block = get_group_id(0), band = block / across;
    const int block_x = block % across * BLOCK_W;
  % if rank == 2:
    const int z = 0, block_y = band * BLOCK_H;
  % else:
    const uint down = (height + BLOCK_H - 1) / BLOCK_H;
    const int z = band / down, block_y = band % down * BLOCK_H;
  % endif
% endif
    const int tile_x = get_local_id(0) * ${vec}, tile_y = get_local_id(1) * ${tile_y};
    const int x = block_x + tile_x, y = block_y + tile_y;
% if staged:
<% layers, tall, wide = (last - first for first, last in zip(low, high)) %>\
  % for name in staged:
    __local ${type_of(name)} ${name}_tile[${layers + 1}][${plus("BLOCK_H", tall)}][${plus("BLOCK_W", wide)}];
  % endfor
    for (int layer = 0; layer <= ${layers}; layer++)
        for (int r = get_local_id(1); r < ${plus("BLOCK_H", tall)}; r += ${group_y})
            for (int c = get_local_id(0); c < ${plus("BLOCK_W", wide)}; c += ${group_x}) {
  % for name in staged:
                ${name}_tile[layer][r][c] = ${element(name, plus("z + layer", low[0]), plus("block_y + r", low[1]), plus("block_x + c", low[2]))};
  % endfor
            }
    barrier(CLK_LOCAL_MEM_FENCE);
% endif
    if (x >= width || y >= height)
        return;

% if window and device.kind == "cpu" and line.itemsize < 4:
<%
    inside = [f"x >= {-low[2]}", f"x + {vec + high[2]} <= width"]
    if rank > 1:
        inside += [f"y >= {-low[1]}", f"y + {tile_y + high[1]} <= height"]
    if rank > 2:
        inside += [f"z >= {-low[0]}", f"z + {high[0]} < depth"]

    def unaligned(tap, ty):
        dz, dy, dx = offsets[tap]
        packed = f"__global const struct __attribute__((packed)) {{ {type_of(tap.array, vec)} all; }}"
        return f"(({packed} *)({tap.array}_array + centre + ({dz}L * height + {dy + ty}) * width + {dx}))->all"
%>\
    // Away from the edges, a CPU loads narrow numbers again faster than it shifts them.
    if (${" && ".join(inside)}) {
        const long centre = ((long)z * height + y) * width + x;
  % for ty in range(tile_y):
        {
${cl.indent(lines.run(vec, lambda tap: unaligned(tap, ty)), 3)}\
    % for name in line.outputs:
            store_${type_of(name)}(${name}_new, ${name}_array + centre + ${ty}L * width);
    % endfor
        }
  % endfor
        return;
    }

% endif
<% left, right = (0, 0) if window or staged else (-low[2], high[2]) %>\
    if (${f"x >= {left} && " * bool(left)}x + ${vec + right} <= width) {
% for dz, dy in sorted({(dz, dy) for _, dz, dy in rows} | {(0, ty) for ty in range(tile_y)}):
        const long start${label(dz, dy)} = row_start(${plus("z", dz)}, ${plus("y", dy)}, ${dims});
% endfor
% for i in beside({dx for shifts in rows.values() for dx in shifts}) if window else ():
        const int column${label(i)} = resolve(${plus("x", i)}, width);
% endfor
% for (name, dz, dy), shifts in rows.items():
<% row, start = f"{name}_row{label(dz, dy)}", f"start{label(dz, dy)}" %>\
  % for dx in [0] if window else sorted(shifts):
<% pointer = plus(f"{name}_array + {start} + x", dx) %>\
        const ${type_of(name, vec)} ${row}_at${label(dx)} = ${or_cval(name, [start], cl.load(vec, pointer) if dx else f"load_{type_of(name)}({pointer})", vec)};
  % endfor
  % for i in beside(shifts) if window else ():
        const ${type_of(name)} ${row}_at${label(i)} = ${or_cval(name, [start, f"column{label(i)}"], f"{name}_array[{start} + column{label(i)}]")};
  % endfor
% endfor
% for ty in range(tile_y):
        ${f"if (y + {ty} < height) " * bool(ty)}{
${cl.indent(lines.run(vec, lambda tap: vector(tap, ty)), 3)}\
  % for name in line.outputs:
            store_${type_of(name)}(${name}_new, ${name}_array + start${label(0, ty)} + x);
  % endfor
        }
% endfor
        return;
    }

    // Few work-items come here, so short code matters more than fast code.
    #pragma unroll 1
    for (int row = y; row < min(y + ${tile_y}, height); row++) {
        #pragma unroll 1
        for (int column = x; column < min(x + ${vec}, width); column++) {
${cl.indent(lines.run(1, lambda tap: element(tap.array, *map(plus, ("z", "row", "column"), offsets[tap]))), 3)}\
% for name in line.outputs:
            ${name}_array[row_start(z, row, ${dims}) + column] = ${name}_new;
% endfor
        }
    }
}
