project:
  type: website
  output-dir: _docs

filters:
  - site.lua

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    code-overflow: wrap
    grid:
      body-width: 1100px

website:
  title: fastbunch
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - section: Tutorials
        contents: tutorials/*.ipynb
      - reference.ipynb
      - section: Source
        contents: api/**
