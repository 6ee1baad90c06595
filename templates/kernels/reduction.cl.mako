% if axis < 0:
<%include file="reduction_whole.mako"/>\
% else:
<%include file="reduction_axis.mako"/>\
% endif
