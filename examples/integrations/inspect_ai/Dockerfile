FROM base
WORKDIR /work
RUN seq 100 >numbers.txt
