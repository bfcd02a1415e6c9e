FROM base
# The import makes matplotlib's list of fonts, which takes seconds.
RUN pip install --no-cache-dir matplotlib numpy pandas scipy && python3 -c 'import matplotlib.pyplot'
