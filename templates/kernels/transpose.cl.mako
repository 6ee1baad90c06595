% if family == "narrow":
<%include file="transpose_narrow.mako"/>\
% else:
<%include file="transpose_tiles.mako"/>\
% endif
