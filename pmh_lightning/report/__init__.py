"""One kind of page for studies, diagnoses and audits: as HTML, as figures, and as Markdown or LaTeX tables."""
