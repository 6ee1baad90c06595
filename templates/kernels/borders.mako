## Defines `resolve`, which gives the index that stands for `i` on an axis of `n`, as SciPy does.
<%def name="resolver(border)" buffered="True">\
% if border == "constant":
// An index outside the array becomes -1, which stands for `cval`.
% else:
// The border is "${border}".
% endif
int resolve(int i, int n)
{
% if border == "nearest":
    return min(max(i, 0), n - 1);
% elif border == "constant":
    return (uint)i < (uint)n ? i : -1;
% else:
    if ((uint)i < (uint)n)
        return i;
  % if border == "wrap":
    return i < 0 ? n - 1 - (-1 - i) % n : i % n;
  % elif border == "reflect":
    const uint period = 2u * n, at = (uint)(i < 0 ? -1 - i : i) % period;
    return at < (uint)n ? at : period - 1 - at;
  % else:
    const uint period = max(2u * n - 2, 1u), at = abs(i) % period;
    return at < (uint)n ? at : period - at;
  % endif
% endif
}\
</%def>
