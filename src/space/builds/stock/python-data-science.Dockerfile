FROM base
# The import makes matplotlib's list of fonts, which takes seconds.
RUN <<'END'
set -e
# {packages}
python3 -c 'import matplotlib.pyplot'
END
