## The create, send and fetch functions of each memory strategy that the plan uses.
<%namespace name="ways" file="strategies.mako"/>\
<%
    import re

    def function(strategy, part, names=()):
        """Marks as used the parameters that this strategy has no need of."""
        body = capture(getattr(ways, strategy), part)
        spare = [n for n in names if not re.search(rf"(?<![>\w]){n}\b", body)]
        return "    cl_int error = CL_SUCCESS;\n" + "".join(f"    (void){n};\n" for n in spare) + body
%>\
% for strategy in used_strategies:

/* The memory strategy ${strategy}. */
static inline cl_int ${p}_create_${strategy}(cl_context context, cl_command_queue queue, ${p}_buffer *buffer,
        cl_mem_flags access, size_t bytes)
{
${function(strategy, "create", ["context", "queue", "access"])}\
}
  % if any(plan.memory(b) == strategy for b in shared):

static inline cl_int ${p}_send_${strategy}(cl_context context, cl_command_queue queue, ${p}_buffer *buffer,
        void *array, size_t bytes, int is_input, int may_wrap)
{
${function(strategy, "send", ["context", "queue", "may_wrap"])}\
}
  % endif
  % if any(plan.memory(b) == strategy and b.is_output for b in shared):

static inline cl_int ${p}_fetch_${strategy}(cl_command_queue queue, ${p}_buffer *buffer,
        void *array, size_t offset, size_t bytes)
{
${function(strategy, "fetch")}\
}
  % endif
% endfor
