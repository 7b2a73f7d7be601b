project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    grid: {body-width: 960px, margin-width: 200px}
    code-overflow: wrap
    html-math-method: mathml  # browsers draw it themselves, so pages load nothing from elsewhere
    css: styles.css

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
      - section: Tutorials
        contents: "8*.ipynb"
      - section: Components
        contents:
          - {section: Data, contents: "0*.ipynb"}
          - {section: Kernels, contents: "1*.ipynb"}
          - {section: Learning by Ignoring, contents: "2*.ipynb"}
          - {section: Alignment, contents: "3*.ipynb"}
          - {section: Several sources, contents: "4*.ipynb"}
          - {section: Review, contents: "5*.ipynb"}
          - {section: Experiments, contents: "6*.ipynb"}
          - {section: The command, contents: "7*.ipynb"}
      - section: Reproductions
        contents:
          - 92_lbi_tables.ipynb
          - 93_lbi_claims.ipynb
          - 94_lbi_sweeps.ipynb
          - 95_multisource_results.ipynb
          - 96_amsat_results.ipynb
          - 99_departures.ipynb
      - section: Benchmarks
        contents: [90_ignoring_results.ipynb, 91_step_cost.ipynb, 91a_feature_speed.ipynb, 97_kernel_speed.ipynb]

metadata-files: [nbdev.yml]
