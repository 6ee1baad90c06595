<%namespace name="cl" file="shared.mako"/>\
<%namespace name="lines" file="lines.mako"/>\
<%
    step = vec * group if strided else vec
    repeats = {name: context.get(f"{name}_repeats", 0) for name in line.inputs}
    broadcast = [name for name in line.inputs if repeats[name]]

    def vector_at(name, index):
        if name in broadcast:
            return f"broadcast_{name}({name}_array, {index}, height, width)"
        return f"load_{lines.type_of(name)}({name}_array + {index})"

    def element_at(name):
        return f"{name}_array[{f'index_of_{name}(i / width, i % width, height, width)' if name in broadcast else 'i'}]"
%>\
// Runs a line on each element.
//   vec = ${vec}: elements in a vector
//   group = ${group}: work-items in a group
//   items = ${items}: vectors for each work-item
//   strided = ${strided}: a work-item's vectors lie a group apart, so that neighbours coalesce
//   streaming = ${streaming}: stores bypass the caches, where the compiler can ask for that
${lines.functions(vec)}
${lines.readers([name for name in line.inputs if name not in broadcast], vec, True)}\
${lines.writers(vec, True, streaming)}\
% for name in broadcast:
<%
    # The bits of `repeats` stand for the width, the height and the batch.
    has_columns, has_rows, has_layers = (not repeats[name] & bit for bit in (1, 2, 4))
    if batch > 1 and has_rows != has_layers:
        row = "row % height" if has_rows else "row / height"
    else:
        row = "row" if has_rows else "0"
    element, vector = lines.type_of(name), lines.type_of(name, vec)
%>\
long index_of_${name}(long row, int column, int height, int width)
{
    return ${f"{row} * width + column" if has_columns else row};
}

${vector} broadcast_${name}(__global const ${element} *array, long i, int height, int width)
{
    long row = i / width;
    int column = i - row * width;
  % if vec > 1:
    if (column + ${vec} > width) {
        ${element} lanes[${vec}];
        #pragma unroll
        for (int lane = 0; lane < ${vec}; lane++) {
            lanes[lane] = array[index_of_${name}(row, column, height, width)];
            row += ++column == width;
            column = column == width ? 0 : column;
        }
        return (${vector})(${", ".join(f"lanes[{i}]" for i in range(vec))});
    }
  % endif
    array += index_of_${name}(row, column, height, width);
    return ${cl.load(vec, "array") if has_columns else "*array"};
}

% endfor
__kernel __attribute__((reqd_work_group_size(${group}, 1, 1)))
void elementwise(${lines.parameters(line.arrays)},
                 long count, int height, int width)
{
    const long first = get_group_id(0) * ${group * items * vec}L + get_local_id(0) * ${vec if strided else vec * items};
    if (first + ${(items - 1) * step + vec} <= count) {
% for i in range(items):
  % for name in line.inputs:
        const ${lines.type_of(name, vec)} ${name}_old${i} = ${vector_at(name, cl.plus("first", i * step))};
  % endfor
% endfor
% for i in range(items):
${cl.indent(lines.run(vec, lambda tap: f"{tap.array}_old{i}", i), 2)}\
  % for name in line.outputs:
        store_${lines.type_of(name)}(${name}_new${i}, ${name}_array + ${cl.plus("first", i * step)});
  % endfor
% endfor
        return;
    }

    #pragma unroll 1
    for (int item = 0; item < ${items}; item++) {
        const long start = first + item * ${step}, end = min(start + ${vec}, count);
        #pragma unroll 1
        for (long i = start; i < end; i++) {
${cl.indent(lines.run(1, lambda tap: element_at(tap.array)), 3)}\
% for name in line.outputs:
            ${name}_array[i] = ${name}_new;
% endfor
        }
    }
}
