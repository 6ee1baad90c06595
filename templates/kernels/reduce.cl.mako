% if axis < 0:
<%include file="reduce_whole.mako"/>\
% elif axis == 1 and width <= short:
<%include file="reduce_short.mako"/>\
% else:
<%include file="reduce_axis.mako"/>\
% endif
