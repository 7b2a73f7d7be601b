format:
  html:
    theme: [cosmo, styles.scss]
    toc: true
    toc-location: left  # which leaves room for wide tables
    grid: {body-width: 1000px, margin-width: 0px}
    code-overflow: wrap
    html-math-method: mathml  # browsers draw it themselves, so pages load nothing from elsewhere
    filters: [offline.lua]

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - section: Start
        contents: [index.ipynb]
      - {section: Tutorials, contents: "00_tutorials/*.ipynb"}
      - {section: Reference, contents: "03_reference/*.ipynb"}
      - {section: The papers, contents: "05_papers/*.ipynb"}
      - {section: Benchmarks, contents: "95_benchmarks/*.ipynb"}
      - section: Components
        contents:
          - {section: Data, contents: "10_data/*.ipynb"}
          - {section: Features, contents: "20_features/*.ipynb"}
          - {section: Kernels, contents: "30_kernel/*.ipynb"}
          - {section: Evidence, contents: "40_evidence/*.ipynb"}
          - {section: Several sources, contents: "45_multisource/*.ipynb"}
          - {section: Training on a source, contents: "50_training/*.ipynb"}
          - {section: Learning by Ignoring, contents: "55_ignoring/*.ipynb"}
          - {section: Alignment, contents: "60_alignment/*.ipynb"}
          - {section: The whole fit, contents: "70_fit/*.ipynb"}
          - {section: Review, contents: "75_review/*.ipynb"}
          - {section: Experiments, contents: "80_experiments/*.ipynb"}
          - {section: The command, contents: "90_command/*.ipynb"}
