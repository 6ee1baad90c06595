## Each def renders the block of its name, from tuner/reporting/page/blocks.py.
## Every expression is escaped, unless it says `n`.
<%def name="blocks(given)">\
% for block in given:
<% getattr(self, type(block).__name__)(block) %>\
% endfor
</%def>\
<%def name="caption(text)">\
% if text:
<p class="aside">${plain(text)}</p>
% endif
</%def>\
<%def name="Text(block)"><p class="${block.style}">${plain(block.text)}</p>
</%def>\
<%def name="Items(block)"><ul>
% for line in block.lines:
<li>${plain(line)}</li>
% endfor
</ul>
</%def>\
<%def name="Terms(block)"><dl class="terms">
% for term, meaning in block.meanings.items():
<div><dt>${term}:</dt> <dd>${meaning}.</dd></div>
% endfor
</dl>
</%def>\
<%def name="Figures(block)"><div class="figures">
% for figure in block.figures:
% if figure.reason:
<p class="wide"><strong>${plain(figure.value)}</strong> ${plain(figure.label)}. ${figure.reason}</p>
% else:
<p><strong>${plain(figure.value)}</strong> ${plain(figure.label)}</p>
% endif
% endfor
</div>
</%def>\
<%def name="Settings(block)"><div><h3>${plain(block.title)}</h3><p class="settings">
% for name, value in block.config.items():
<code>${plain(name)}=<strong>${plain(str(value))}</strong></code>
% endfor
</p></div>
</%def>\
<%def name="Code(block)"><pre tabindex="0" class="${'wraps' if block.wraps else ''}"><code>${block.text}</code></pre>
</%def>\
<%def name="Suggestion(block)"><p>${plain(block.text)} <code class="command">${plain(block.command)}</code></p>
</%def>\
<%def name="HeatMap(block)"><% Table(block.table, True) %></%def>\
<%def name="Table(block, is_shaded=False)">\
<% labels = sum(column.justify == "left" for column in block.columns) %>\
<div class="grid">
% if block.title:
<h3>${plain(block.title)}</h3>
% endif
% if block.rows:
<div class="scroll" tabindex="0"><table>
% for row in zip(*(column.cells for column in block.columns)):
<tr>\
% for column, cell in enumerate(map(str, row)):
<%
    is_head = loop.parent.first or not column
    tag = "th" if is_head else "td"
    kind = ""
    if column < labels:
        kind = "words"
    elif cell.startswith("*") and not is_head:
        kind = "changed"
    share = min(float(cell[:-1]), 100) if is_shaded and not is_head and cell.endswith("%") else None
%>\
<${tag}\
% if kind:
 class="${kind}"\
% endif
% if share is not None:
 style="--share:${share}%"\
% endif
>${cell}</${tag}>\
% endfor
</tr>
% endfor
</table></div>
% endif
<% caption(block.caption) %>\
</div>
</%def>\
<%def name="Bars(block)">\
<% longest = block.longest %>\
<div><h3>${plain(block.title)}</h3>
% if block.legend:
<p class="legend">\
% for name in block.legend:
<span><span class="key part${loop.index}"></span>${name}</span>\
% endfor
</p>
% endif
<div class="bars">
% for bar in block.bars:
<div class="bar"><span class="label">${plain(bar.label)}\
% if bar.tag:
 <span class="tag">${plain(bar.tag)}</span>\
% endif
</span> <span class="track">\
% for name, length in bar.parts.items():
<span class="part${block.legend.index(name) if block.legend else 0}" style="width:${round(100 * length / longest, 2)}%"></span>\
% endfor
</span> <span class="value">${bar.text}</span></div>
% endfor
</div>
<% caption(block.caption) %>\
</div>
</%def>\
<%def name="Plot(block)"><div><h3>${plain(block.title)}</h3>
<div data-draw="plot"><script type="application/json">${as_json(block) | n}</script></div>
<% caption(block.caption) %>\
</div>
</%def>\
<%def name="Data(block)"><div data-draw="table"><script type="application/json">${as_json(block) | n}</script></div>
</%def>\
<%def name="ColumnPlots(block)"><div data-draw="columns"></div>
</%def>\
<%def name="Row(block)"><div class="row">
<% blocks(block.blocks) %>\
</div>
</%def>\
<%def name="Fold(block)">\
<% anchor = block.anchor and unique(block.anchor) %>\
<details\
% if anchor:
 id="${anchor}" class="card"\
% endif
${" open" if block.is_open else ""}><summary>\
% if block.badge:
<span class="badge ${block.badge.split()[0]}">${block.badge}</span> \
% endif
<span class="title">${plain(block.title)}</span> <span class="gist">${plain(block.gist)}</span></summary>
<% blocks(block.blocks) %>\
% if block.badge:
<p class="aside"><a href="#${anchor}">Link to this</a></p>
% endif
</details>
</%def>\
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-${script_hash | n}'">
<link rel="icon" href="data:,">
<title>cltune report</title>
<style>
${style | n}</style>
<script>${script | n}</script>
</head>
<body>
<nav><div><h1><a href="#">cltune<span> report</span></a></h1>
% for question in questions:
<a href="#${question.anchor}">${question.word}</a>
% endfor
<button id="theme" type="button" aria-label="Switch between the light and the dark theme" hidden>◐</button>
</div></nav>
<main>
<noscript><p class="warning">The plots and the tables of trials need JavaScript. A wide table scrolls sideways.</p></noscript>
% for question in questions:
<section id="${question.anchor}">
<h2>${question.title}</h2>
<% blocks(question.blocks) %>\
</section>
% endfor
<footer class="aside">
% for line in left_out:
<p>Left out: ${plain(line)}</p>
% endfor
<p>Written by cltune ${version}.</p>
</footer>
</main>
</body>
</html>
