project:
  output-dir: _docs

website:
  title: "lbi-nb"
  site-url: "https://lbi-nb.github.io/lbi-nb"
  description: "Learn which source examples to ignore, which sources to trust and what to label next"
  repo-branch: main
  repo-url: "https://github.com/lbi-nb/lbi-nb"
