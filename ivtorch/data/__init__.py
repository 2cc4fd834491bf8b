"""Audio files, tables, labelled clips and corpora."""
