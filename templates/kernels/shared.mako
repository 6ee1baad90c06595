## Spellings of types, loads and stores that work for vectors and for scalars alike.

<%def name="scalar(dtype)">${{"float32": "float", "float64": "double"}[dtype.name]}</%def>

<%def name="vector(base, lanes)">${base}${lanes if lanes > 1 else ""}</%def>

<%def name="load(lanes, pointer)">${f"vload{lanes}(0, {pointer})" if lanes > 1 else f"*({pointer})"}</%def>

<%def name="store(lanes, value, pointer)">${f"vstore{lanes}({value}, 0, {pointer})" if lanes > 1 else f"*({pointer}) = {value}"}</%def>
