## Every expression is escaped, unless it says `n`.
<%def name="table(shown)">\
<% labels = sum(column.justify == "left" for column in shown.columns) %>\
<div class="card ${'wide' if labels > 2 else ''}">
<h4>${plain(shown.title)}</h4>
% if shown.rows:
<div class="scroll" tabindex="0"><table>
% for row in zip(*(column.cells for column in shown.columns)):
<tr>\
% for column, cell in enumerate(map(str, row)):
<%
    tag = "th" if loop.parent.first or not column else "td"
    kind = "words" if column < labels else "changed" if cell.startswith("*") else "figure"
%>\
<${tag} class="${kind}">${plain(cell)}</${tag}>\
% endfor
</tr>
% endfor
</table></div>
% endif
% if shown.caption:
<p class="aside">${plain(shown.caption)}</p>
% endif
</div>
</%def>\
<%def name="picture(shown)">\
<figure class="card">
<h4>${plain(shown.title)}</h4>
<div class="scroll ${'fits' if shown.fits else ''}" role="img" aria-label="${plain(shown.title)}">${shown.svg | n}</div>
% if shown.caption:
<figcaption class="aside">${plain(shown.caption)}</figcaption>
% endif
</figure>
</%def>\
<%def name="listing(title, lines)">\
% if lines:
<h3>${title}</h3>
<ul>
% for line in lines:
<li>${plain(line)}</li>
% endfor
</ul>
% endif
</%def>\
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>cltune report</title>
<style>
body { margin: 0 auto; max-width: 78rem; padding: 0 .75rem 3rem; font: 1rem/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff; overflow-wrap: anywhere; }
nav { display: flex; flex-wrap: wrap; gap: .5rem; }
nav a { padding: .45rem .8rem; border: 1px solid #bbb; border-radius: .3rem; color: #00598c; text-decoration: none; }
h2 { margin: 2.5rem 0 0; padding-top: 1rem; border-top: 3px solid #1a1a1a; }
h3 { margin: 1.8rem 0 .3rem; border-bottom: 1px solid #ccc; }
h4 { margin: .6rem 0 .3rem; font-size: .95rem; }
.cards { display: flex; flex-wrap: wrap; gap: .5rem 2rem; }
.card { margin: 0; min-width: min(100%, 23.5rem); max-width: 100%; width: min-content; }
.card.wide { width: auto; }
.scroll { overflow-x: auto; }
.scroll svg { display: block; height: auto; }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; overflow-wrap: normal; }
th, td { padding: .2rem .5rem; border-bottom: 1px solid #e2e2e2; text-align: right; }
tr:first-child th { border-bottom-color: #888; }
th:first-child { position: sticky; left: 0; padding-left: 0; background: #fff; font-weight: 500; white-space: nowrap; }
.words { text-align: left; }
.figure { white-space: nowrap; }
.changed { font-weight: 700; background: #fff1c2; white-space: nowrap; }
.aside, li { color: #4a4a4a; font-size: .875rem; margin: .3rem 0; }
summary { padding: .4rem 0; cursor: pointer; }
pre { overflow-x: auto; padding: .7rem; background: #f5f5f5; font-size: .8rem; overflow-wrap: normal; }
@media (max-width: 26rem) {
  .fits svg { width: 100%; }
  table { font-size: .8rem; }
  th, td { padding: .2rem .25rem; }
}
</style>
</head>
<body>
<h1>cltune report</h1>
<nav>
% for section in sections:
<a href="#section-${loop.index}">${plain(section.title)}</a>
% endfor
</nav>
% for section in sections:
<section id="section-${loop.index}">
<h2>${plain(section.title)}</h2>
<p class="aside">${plain(section.subtitle)}</p>
% for heading, row in section.parts.items():
% if heading:
<h3>${heading}</h3>
% endif
<div class="cards">
% for shown in row:
${picture(shown) if hasattr(shown, "svg") else table(shown)}\
% endfor
</div>
% endfor
% if section.sources:
<h3>Winning source</h3>
% endif
% for title, source in section.sources.items():
% if source:
<details><summary>${plain(title)}</summary><pre><code>${source}</code></pre></details>
% else:
<p class="aside">${plain(title)}: the database holds no code. To see it, give --space the FILE.py as it was searched.</p>
% endif
% endfor
% for title, lines in section.notes.items():
${listing(title, lines)}\
% endfor
</section>
% endfor
${listing("Spaces that were left out", omitted)}\
<footer class="aside"><p>Written by cltune ${version}.</p></footer>
</body>
</html>
