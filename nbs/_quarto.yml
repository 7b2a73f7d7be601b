# nbdev looks for this file here. The settings are in the one at the top level.
project:
  type: website
metadata-files: [../_quarto.yml, nbdev.yml]
