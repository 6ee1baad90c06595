## The code of one space with one dtype.
<%namespace name="geometry" file="geometry.mako"/>\
<%namespace name="results" file="results.mako"/>\
<%namespace name="interface" file="interface.mako"/>\

${geometry.space(section)}\

${results.tables(section)}\

${interface.functions(section)}\
