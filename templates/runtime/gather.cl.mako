// Copies a view with any strides into C order. Offsets and strides count words.
__kernel void gather(__global ${word} *to, __global const ${word} *from, long count, long offset\
% for axis in range(rank):
, long length${axis}, long stride${axis}\
% endfor
)
{
    const long index = get_global_id(0);
    if (index >= count)
        return;
    long rest = index;
% for axis in reversed(range(rank)):
    offset += rest % length${axis} * stride${axis};
    rest /= length${axis};
% endfor
    to[index] = from[offset];
}
