format:
  html:
    theme: [cosmo, styles.scss]
    toc: true
    toc-location: left  # which leaves room for wide tables
    grid: {body-width: 1000px, margin-width: 0px}
    code-overflow: wrap
    html-math-method: mathml  # browsers draw it themselves, so pages load nothing from elsewhere
    filters: [offline.lua, folding.lua, readable.lua]

website:
  page-navigation: true
  search: {collapse-after: 6}  # so that every use of a name in the reference shows
  navbar:
    background: primary
    search: true
    left:
      - {text: Guide, href: index.ipynb}
      - text: Components
        menu:
          - {text: Data, href: 10_data/01_storage.ipynb}
          - {text: Features, href: 20_features/01_cache.ipynb}
          - {text: Kernels, href: 30_kernel/01_kernels.ipynb}
          - {text: Evidence, href: 40_evidence/01_space.ipynb}
          - {text: Several sources, href: 45_multisource/01_sources.ipynb}
          - {text: Training on a source, href: 50_training/01_ranks.ipynb}
          - {text: Learning by Ignoring, href: 55_ignoring/01_hypergradient.ipynb}
          - {text: Alignment, href: 60_alignment/01_base.ipynb}
          - {text: The whole fit, href: 70_fit/01_choices.ipynb}
          - {text: Review, href: 75_review/01_gallery.ipynb}
          - {text: Experiments, href: 80_experiments/01_runner.ipynb}
          - {text: The command, href: 90_command/01_commands.ipynb}
  # Each part has its own sidebar. Quarto builds a page's sidebar anew, so a long one slows every page.
  sidebar:
    - title: Guide
      style: floating
      collapse-level: 1  # only the reader's section is open, so the page's own contents stay in view
      contents:
        - {text: Overview, href: index.ipynb}
        - section: Tutorials
          contents:
            - 00_tutorials/01_your_folders.ipynb
            - 00_tutorials/05_your_text.ipynb
            - 00_tutorials/06_your_table.ipynb
            - 00_tutorials/02_your_learner.ipynb
            - 00_tutorials/03_text_sources.ipynb
            - 00_tutorials/04_what_to_label.ipynb
        - {section: Reference, contents: "03_reference/*.ipynb"}
        - {section: The papers, contents: "05_papers/*.ipynb"}
        - {section: Benchmarks, contents: "95_benchmarks/*.ipynb"}
    - {title: Data, contents: [{section: Data, contents: "10_data/*.ipynb"}]}
    - {title: Features, contents: [{section: Features, contents: "20_features/*.ipynb"}]}
    - {title: Kernels, contents: [{section: Kernels, contents: "30_kernel/*.ipynb"}]}
    - {title: Evidence, contents: [{section: Evidence, contents: "40_evidence/*.ipynb"}]}
    - {title: Several sources, contents: [{section: Several sources, contents: "45_multisource/*.ipynb"}]}
    - {title: Training on a source, contents: [{section: Training on a source, contents: "50_training/*.ipynb"}]}
    - {title: Learning by Ignoring, contents: [{section: Learning by Ignoring, contents: "55_ignoring/*.ipynb"}]}
    - {title: Alignment, contents: [{section: Alignment, contents: "60_alignment/*.ipynb"}]}
    - {title: The whole fit, contents: [{section: The whole fit, contents: "70_fit/*.ipynb"}]}
    - {title: Review, contents: [{section: Review, contents: "75_review/*.ipynb"}]}
    - {title: Experiments, contents: [{section: Experiments, contents: "80_experiments/*.ipynb"}]}
    - {title: The command, contents: [{section: The command, contents: "90_command/*.ipynb"}]}
