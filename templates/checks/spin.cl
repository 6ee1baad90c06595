// Takes a time that grows with the grid. Mesa's llvmpipe cuts long loops short, so the loop is not.
__kernel void spin(__global uint *result, uint rounds)
{
    uint value = get_global_id(0);
    for (uint round = 0; round < rounds; round++)
        value = (value ^ value >> 7) * 0x9e3779b1u + round;
    if (value == 1)
        *result = value;
}
