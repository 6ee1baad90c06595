/* Text of a fixed length, and the regular expressions that cltune has for the names of devices. */

#include <stdarg.h>
#include <stdio.h>

typedef struct {
    char text[256];
} cltune_text;

#ifdef __GNUC__
__attribute__((unused))
#endif
static cltune_text cltune_format(const char *format, ...)
{
    cltune_text result;
    va_list values;
    va_start(values, format);
    vsnprintf(result.text, sizeof result.text, format, values);
    va_end(values);
    return result;
}

static inline int cltune_is(const char *a, const char *b) { return strcmp(a, b) == 0; }
static inline int cltune_starts(const char *text, const char *start) { return strncmp(text, start, strlen(start)) == 0; }
static inline char cltune_lower(char c) { return c >= 'A' && c <= 'Z' ? (char)(c - 'A' + 'a') : c; }
static inline int cltune_is_digit(char c) { return c >= '0' && c <= '9'; }
static inline int cltune_is_letter(char c) { return cltune_lower(c) >= 'a' && cltune_lower(c) <= 'z'; }
static inline int cltune_is_word(char c) { return cltune_is_letter(c) || cltune_is_digit(c) || c == '_'; }

static inline cltune_text cltune_lower_case(const char *text)
{
    cltune_text result = cltune_format("%s", text);
    for (char *c = result.text; *c; c++)
        *c = cltune_lower(*c);
    return result;
}

typedef struct {
    const char *pattern, *text;
    int ignores_case;
    struct {
        const char *start, *end;
    } groups[3];
} cltune_match;

/* A bracket of the pattern that has been entered, `count` times before. */
typedef struct cltune_bracket {
    const char *item, *start;
    int count;
    const struct cltune_bracket *outer;
} cltune_bracket;

/* Skips one character, escape, class or bracket of a pattern. */
static inline const char *cltune_after(const char *item)
{
    const char *next = item + 1;
    if (*item == '\\')
        return next + 1;
    while (*item == '[' && *next != ']')
        next += *next == '\\' ? 2 : 1;
    while (*item == '(' && *next != ')')
        next = cltune_after(next);
    return next + (*item == '[' || *item == '(');
}

static inline int cltune_item_fits(const cltune_match *match, const char *item, char c)
{
    if (*item == '\\')
        return item[1] == 'w' ? cltune_is_word(c) : item[1] == 'd' ? cltune_is_digit(c) : item[1] == c;
    if (*item != '[')
        return match->ignores_case ? cltune_lower(*item) == cltune_lower(c) : *item == c;
    const int negates = item[1] == '^';
    const char own = match->ignores_case ? cltune_lower(c) : c;
    int found = 0;
    for (const char *at = item + 1 + negates; *at != ']'; at += *at == '\\' ? 2 : 1) {
        if (*at != '\\' && at[1] == '-' && at[2] != ']') {
            found |= own >= at[0] && own <= at[2];
            at += 2;
        } else {
            found |= cltune_item_fits(match, at, c);
        }
    }
    return found != negates;
}

static inline int cltune_match_from(cltune_match *, const char *item, int count, const char *text, const cltune_bracket *);

/* The end of a bracket: notes what a group has matched, and goes on after it. */
static inline int cltune_leave(cltune_match *match, const char *text, const cltune_bracket *bracket)
{
    if (!bracket || cltune_starts(bracket->item, "(?=") || cltune_starts(bracket->item, "(?!"))
        return 1;
    if (!cltune_match_from(match, bracket->item, bracket->count + 1, text, bracket->outer))
        return 0;
    int number = 0;
    for (const char *at = match->pattern; at < bracket->item; at = *at == '(' ? at + 1 : cltune_after(at))
        number += at[0] == '(' && at[1] != '?';
    if (bracket->item[1] != '?' && number < 3 && !match->groups[number].start) {
        match->groups[number].start = bracket->start;
        match->groups[number].end = text;
    }
    return 1;
}

/* Matches the item once more, and then the rest of the pattern. */
static inline int cltune_match_once(cltune_match *match, const char *item, int count, const char *text, const cltune_bracket *outer)
{
    int width = 0, holds = 0;
    if (*item == '(') {
        const cltune_bracket bracket = {item, text, count, outer};
        for (const char *at = item + (item[1] == '?' ? 2 : 0); !holds && *at != ')';) {
            holds = cltune_match_from(match, ++at, 0, text, &bracket);
            while (*at != '|' && *at != ')')
                at = cltune_after(at);
        }
        if (item[1] != '?' || item[2] == ':')
            return holds;
        holds = holds == (item[2] == '=');
    } else if (*item == '^' || *item == '$') {
        holds = *item == '^' ? text == match->text : !*text;
    } else if (cltune_starts(item, "\\b")) {
        holds = cltune_is_word(*text) != (text > match->text && cltune_is_word(text[-1]));
    } else {
        width = 1;
        holds = *text && (*item == '.' || cltune_item_fits(match, item, *text));
    }
    return holds && cltune_match_from(match, item, count + 1, text + width, outer);
}

/* Matches the pattern from an item on, which has matched `count` times already. */
static inline int cltune_match_from(cltune_match *match, const char *item, int count, const char *text, const cltune_bracket *outer)
{
    if (!*item || *item == '|' || *item == ')')
        return cltune_leave(match, text, outer);
    const char *next = cltune_after(item);
    int least = 1, most = 1, is_lazy = 0;
    if (*next && strchr("?*+{", *next)) {
        least = *next == '{' ? next[1] - '0' : *next == '+';
        most = *next == '{' ? strchr(next, '}')[-1] - '0' : *next == '?' ? 1 : INT_MAX;
        next = (*next == '{' ? strchr(next, '}') : next) + 1;
        is_lazy = *next == '?';
        next += is_lazy;
    }
    if (is_lazy && count >= least && cltune_match_from(match, next, 0, text, outer))
        return 1;
    if (count < most && cltune_match_once(match, item, count, text, outer))
        return 1;
    return !is_lazy && count >= least && cltune_match_from(match, next, 0, text, outer);
}

/* Python's `re.search`, for a pattern that is one group. It may start with (?i), and counts are under 10. */
static inline int cltune_search(cltune_match *match, const char *pattern, const char *text)
{
    memset(match, 0, sizeof *match);
    match->ignores_case = cltune_starts(pattern, "(?i)");
    match->pattern = pattern + 4 * match->ignores_case;
    match->text = text;
    for (size_t start = 0; start <= strlen(text); start++)
        if (cltune_match_from(match, match->pattern, 0, text + start, NULL))
            return 1;
    return 0;
}

/* Empty if the group took no part in the match. */
static inline cltune_text cltune_group(const cltune_match *match, int number)
{
    const char *start = match->groups[number].start;
    return cltune_format("%.*s", start ? (int)(match->groups[number].end - start) : 0, start ? start : "");
}
