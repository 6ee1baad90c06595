% if axis < 0:
<%include file="reduce_whole.mako"/>\
% else:
<%include file="reduce_axis.mako"/>\
% endif
