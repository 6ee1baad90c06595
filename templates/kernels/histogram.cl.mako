<%namespace name="cl" file="shared.mako"/>\
<%
    words = max(1, vec // 4)
    word_t = cl.vector("uint", words) if vec > 1 else "uchar"
    values = [
        f"({cl.lane('word', i // 4, words)} >> {i % 4 * 8}) & 255" if vec > 1 else "word"
        for i in range(vec)
    ]

    def tally(value, position):
        if counters == "private":
            return f"own[{position % copies}][{value}]++"
        return f"atomic_inc(own + ({value}) * {copies})"
%>\
// Counts how often each of the 256 byte values occurs.
//   vec = ${vec}: bytes in a load
//   group = ${group}: work-items in a group
//   spread = ${spread}: a work-item's loads are contiguous, or lie a group or the grid apart
//   counters = ${counters}: where the counts are kept until the end
//   copies = ${copies}: sets of counters, so that equal bytes do not wait for each other
#define BINS 256

__kernel void clear(__global uint *counts)
{
    counts[get_global_id(0)] = 0;
}

__kernel __attribute__((reqd_work_group_size(${group}, 1, 1)))
void count_bytes(__global const uchar *restrict values, __global uint *restrict counts, long count)
{
% if counters == "global":
    __global uint *own = counts;
% elif counters == "local":
    // A bin's copies lie side by side, so each falls in a bank of its own.
    __local uint shared[BINS * ${copies}];
    const int id = get_local_id(0);
    for (int i = id; i < BINS * ${copies}; i += ${group})
        shared[i] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    __local uint *own = shared + id % ${copies};
% else:
    // The padding keeps a bin's copies from lying 4 KiB apart, where a CPU confuses them.
    uint own[${copies}][BINS + 8];
    for (int copy = 0; copy < ${copies}; copy++)
        for (int bin = 0; bin < BINS; bin++)
            own[copy][bin] = 0;
% endif

    const long loads = count / ${vec};
${cl.share("loads", spread)}
    for (long i = first; i < end; i += step) {
        const ${word_t} word = ((__global const ${word_t} *)values)[i];
% for position, value in enumerate(values):
        ${tally(value, position)};
% endfor
    }
% if vec > 1:
    if (get_global_id(0) == 0)
        for (long i = loads * ${vec}; i < count; i++)
            ${tally("values[i]", 0)};
% endif
% if counters == "local":

    barrier(CLK_LOCAL_MEM_FENCE);
    for (int bin = id; bin < BINS; bin += ${group}) {
        uint total = 0;
        for (int copy = 0; copy < ${copies}; copy++)
            total += shared[bin * ${copies} + (bin + copy) % ${copies}];
        if (total)
            atomic_add(counts + bin, total);
    }
% elif counters == "private":

    for (int bin = 0; bin < BINS; bin++) {
        const uint total = ${" + ".join(f"own[{copy}][bin]" for copy in range(copies))};
        if (total)
            atomic_add(counts + bin, total);
    }
% endif
}
