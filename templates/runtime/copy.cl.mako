## This follows a user's source, so each name has a prefix that none of its macros will have.
% for word in words:
__kernel void cltune_copy_${word}(__global ${word} *cltune_to, __global const ${word} *cltune_from, ulong cltune_count)
{
    if (get_global_id(0) < cltune_count)
        cltune_to[get_global_id(0)] = cltune_from[get_global_id(0)];
}
% endfor
