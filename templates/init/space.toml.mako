<%def name="tables(group, entries)">\
% for name, entry in entries.items():

[${group}.${name}]
  % for line in entry.comment.splitlines():
# ${line}
  % endfor
  % for key, value in entry.value.items():
${key} = ${toml(value)}
  % endfor
% endfor
</%def>\
<% first, names = guess.launches[0], ", ".join(launch["kernel"] for launch in guess.launches) %>\
# A space for the kernel${"s" if guess.repeat else ""} ${names}.${"\n#" if guess.repeat else ""} Its sizes, shapes and values are guesses, so check them.
# Then tune it with `cltune search --space FILE.toml`. docs/spaces.md lists all keys.

source = ${toml(source)}
% if not guess.repeat:
kernel = ${toml(first["kernel"])}
% endif
% if options:
options = ${toml([*options])}
% endif
% if include_dirs:
include_dirs = ${toml(include_dirs)}
% endif

% if guess.repeat:
# One call runs all [[launches]] in their order, so many times. Remove this line to run them once.
repeat = ${toml(guess.repeat)}
# If a step reads one buffer and writes another, which the next step reads, name the two:
# swap = ["READ", "WRITTEN"]
% else:
# The kernel's arguments in order. A name is a buffer, a dimension or a scalar from below.
args = ${toml(first["args"])}

# The number of work-items, which is rounded up to whole groups. If each one handles ITEMS
# elements, write "ceil_div(${next(iter(guess.dims))}, ITEMS)".
global_size = ${toml(first["global_size"])}
local_size = ${toml(first["local_size"])}
% endif

# cltune generates variants of the kernel, with other local sizes, vectors and more.
rewrite = true

# Values are tried together only if all of these hold, as in ["A * B <= 256", "A % B == 0"].
constraints = ${toml(guess.constraints)}

# true lets a call take any size. It promises that the kernel does not rely on one particular size.
any_size = ${toml(guess.any_size)}
% if guess.switches:

# The source asks only whether these are defined: ${", ".join(guess.switches)}. To tune one, change
# its #ifdef to #if, and add it to [params]. To turn one on for good:
# options = "-D${guess.switches[0]}"
% endif
% if guess.repeat:

# In args, a name is a buffer, a dimension or a scalar from below. "iteration" is the number of the
# repetition, from 0. global_size is the number of work-items, which is rounded up to whole groups.
  % for at, launch in enumerate(guess.launches):
${"\n" if at else ""}[[launches]]
    % for name in guess.counted[launch["kernel"]]:
# By its name, ${name} gets "iteration". If it is something else, make it a scalar.
    % endfor
    % for key, value in launch.items():
${key} = ${toml(value)}
    % endfor
  % endfor
% endif

# The values to try, the untuned one first. The kernel sees each parameter as a macro.
[params]
% for name, entry in guess.params.items():
${name} = ${toml(entry.value)}${f"  # {entry.comment}" if entry.comment else ""}
% endfor

# The size to tune at. --size gives another.
[dims]
% for name, length in guess.dims.items():
${name} = ${length}
% endfor
% for name, fields in guess.structs.items():

[structs.${name}]
  % for field, dtype in fields.items():
${field} = ${toml(dtype)}
  % endfor
% endfor

# The kernel must write all of an "out" buffer. Use "inout" for one that it reads too, or writes in
# part. Inputs get random values, unless you add data = "FILE.npy" or fill = 0.
${tables("buffers", guess.buffers)}\
% if guess.scalars:

# A call can set each scalar by name. With test_values = [...], the winner is verified at those too.
${tables("scalars", guess.scalars)}\
% endif

# The untuned outputs count as right. To compare with a plain kernel in the same file instead:
% if guess.repeat:
# [[reference.launches]]
# kernel = "NAME", with its args and global_size, and so on for each launch
% else:
# [reference]
# kernel = "NAME"
% endif
# Or give each output expected = "FILE.npy", and each input its data.
