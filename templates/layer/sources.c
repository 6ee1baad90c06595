/* Writes out a source's includes. An edit to a header then changes the source's key, and a recording
 * needs no file of the program's.
 */

#include "layer.h"

#include <ctype.h>

enum { MOST_FOLDERS = 64, MOST_INCLUDES = 10000 };

typedef struct {
    FILE *out;
    /* Those of `-I`, and then the current folder. */
    char *folders[MOST_FOLDERS + 1];
    int folder_count, includes;
    const Header *headers;
    size_t header_count;
    bool has_failed;
} Expansion;

/* The files that are being included, the innermost first. */
typedef struct OpenFile {
    const char *path;
    uint64_t hash;
    const struct OpenFile *outer;
} OpenFile;

/* The length of the word that starts here. A space between quotes does not end it. */
static size_t word_length(const char *start)
{
    size_t length = 0;
    for (bool is_quoted = false; start[length] && (is_quoted || !isspace((unsigned char)start[length])); length++)
        is_quoted ^= start[length] == '"';
    return length;
}

static const char *after_spaces(const char *text)
{
    return text + strspn(text, " \t\r\n\v\f");
}

static char *unquoted(const char *word, size_t length)
{
    char *text = allocate(length + 1), *end = text;
    for (size_t at = 0; at < length; at++)
        if (word[at] != '"')
            *end++ = word[at];
    return text;
}

/* Returns the options without `-I`. If there is an expansion, it gets those folders. */
static char *split_options(const char *options, Expansion *expansion)
{
    char *kept = allocate(strlen(options) + 2);
    for (const char *word = after_spaces(options); *word; word = after_spaces(word + word_length(word))) {
        if (strncmp(word, "-I", 2)) {
            strcat(kept, *kept ? " " : "");
            strncat(kept, word, word_length(word));
            continue;
        }
        word = after_spaces(word + 2);
        if (expansion && expansion->folder_count == MOST_FOLDERS)
            expansion->has_failed = true;
        else if (expansion)
            expansion->folders[expansion->folder_count++] = unquoted(word, word_length(word));
    }
    for (char *end; (end = strpbrk(kept, "\r\n"));)
        *end = ' ';
    return kept;
}

char *plain_options(const char *options)
{
    return split_options(options, NULL);
}

char *all_options(const char *options)
{
    static const char *const variables[] = {
        "POCL_EXTRA_BUILD_FLAGS", "AMD_OCL_BUILD_OPTIONS", "AMD_OCL_BUILD_OPTIONS_APPEND", "IGC_ExtraOCLOptions",
        "CLOVER_EXTRA_BUILD_OPTIONS", "CLOVER_EXTRA_COMPILE_OPTIONS", "OCLGRIND_BUILD_OPTIONS",
    };
    char *all = text_of("%s", options ?: "");
    for (size_t at = 0; at < sizeof variables / sizeof *variables; at++) {
        char *longer = text_of("%s %s", all, getenv(variables[at]) ?: "");
        free(all);
        all = longer;
    }
    return all;
}

/* Returns a file's text and sets its path, or returns NULL. */
static char *find_file(Expansion *expansion, const char *name, const char *includer, char **path)
{
    for (size_t at = 0; at < expansion->header_count; at++)
        if (!strcmp(expansion->headers[at].name, name))
            return text_of("%s", expansion->headers[at].text);
    if (*name == '/')
        return read_file(*path = text_of("%s", name));
    if (includer) {
        *path = text_of("%.*s/%s", (int)(strrchr(includer, '/') - includer), includer, name);
        char *beside = read_file(*path);
        if (beside)
            return beside;
    }
    char *found = NULL;
    for (int at = 0; at < expansion->folder_count; at++) {
        char *candidate = text_of("%s/%s", expansion->folders[at], name), *text = read_file(candidate);
        if (text && !found) {
            free(*path);
            *path = candidate;
            found = text;
            continue;
        }
        /* Drivers differ in whether the current folder comes first, last, or not at all. */
        expansion->has_failed |= text && at == expansion->folder_count - 1 && strcmp(text, found);
        free(candidate);
        free(text);
    }
    return found;
}

static void expand(Expansion *expansion, const char *text, const OpenFile *open);

/* `name` starts at its quote or bracket. Returns false if there is no such file. */
static bool include(Expansion *expansion, const char *name, const OpenFile *outer)
{
    char *plain = unquoted(name + 1, strcspn(name + 1, "\">\n")), *path = NULL;
    char *text = find_file(expansion, plain, *name == '"' && outer ? outer->path : NULL, &path);
    const OpenFile file = {path, text ? hash_of(0, text, strlen(text)) : 0, outer};
    const bool is_found = text;
    bool is_open = false;
    for (; outer; outer = outer->outer)
        is_open |= outer->hash == file.hash;
    expansion->has_failed |= ++expansion->includes > MOST_INCLUDES;
    if (text && !is_open && !expansion->has_failed) {
        const bool is_once = strstr(text, "#pragma once");
        if (is_once)
            fprintf(expansion->out, "#ifndef CLTUNE_ONCE_%lx\n#define CLTUNE_ONCE_%lx\n", file.hash, file.hash);
        expand(expansion, text, &file);
        fputs(is_once ? "\n#endif\n" : "\n", expansion->out);
    }
    free(text);
    free(path);
    free(plain);
    return is_found;
}

/* What follows `#WORD` on a line, or NULL if the line is no such directive. */
static const char *directive(const char *line, const char *word)
{
    line += strspn(line, " \t");
    for (const char *end; !strncmp(line, "/*", 2) && (end = strstr(line + 2, "*/")) && end < strchrnul(line, '\n');)
        line = end + 2 + strspn(end + 2, " \t");
    if (*line != '#')
        return NULL;
    line += 1 + strspn(line + 1, " \t");
    return strncmp(line, word, strlen(word)) ? NULL : line + strlen(word) + strspn(line + strlen(word), " \t");
}

static bool ends_in_a_comment(const char *line, const char *end, bool is_in_a_comment)
{
    for (bool is_in_a_string = false; line + 1 < end; line++) {
        if (is_in_a_string && *line == '\\')
            line++;
        else if (!is_in_a_comment && *line == '"')
            is_in_a_string = !is_in_a_string;
        else if (!is_in_a_comment && !is_in_a_string && !strncmp(line, "//", 2))
            break;
        else if (!is_in_a_string && !strncmp(line, is_in_a_comment ? "*/" : "/*", 2)) {
            is_in_a_comment = !is_in_a_comment;
            line++;
        }
    }
    return is_in_a_comment;
}

static void expand(Expansion *expansion, const char *text, const OpenFile *open)
{
    /* pyopencl ends a source with a variable that has a new name at each build. */
    static const char random_name[] = "__constant int pyopencl_defeat_cache_";
    bool is_in_a_comment = false;
    if (!strncmp(text, "\xEF\xBB\xBF", 3))
        text += 3;
    for (const char *line = text, *end; *line; line = end) {
        end = strchrnul(line, '\n');
        end += *end != 0;
        const char *name = is_in_a_comment ? NULL : directive(line, "include");
        const char *pragma = is_in_a_comment ? NULL : directive(line, "pragma");
        is_in_a_comment = ends_in_a_comment(line, end, is_in_a_comment);
        if (name && *name != '"' && *name != '<')
            expansion->has_failed = true;
        else if (name && include(expansion, name, open))
            fputs(is_in_a_comment ? "/*\n" : "", expansion->out);
        else if (!(pragma && !strncmp(pragma, "once", 4)) && strncmp(line, random_name, strlen(random_name)))
            fwrite(line, 1, end - line, expansion->out);
    }
}

char *whole_source(const char *source, const char *options, const Header *headers, size_t header_count)
{
    char *text = NULL;
    size_t length;
    Expansion expansion = {.out = open_memstream(&text, &length), .headers = headers, .header_count = header_count};
    if (!expansion.out)
        return NULL;
    free(split_options(options, &expansion));
    expansion.folders[expansion.folder_count++] = text_of(".");
    expand(&expansion, source, NULL);
    for (int at = 0; at < expansion.folder_count; at++)
        free(expansion.folders[at]);
    if (fclose(expansion.out) || expansion.has_failed || strstr(options, "-include")) {
        free(text);
        return NULL;
    }
    /* With and without pyopencl's variable, the source must be the same. */
    while (length && text[length - 1] == '\n')
        text[--length] = 0;
    return text;
}
