# Debian's PgBouncer, since the project publishes no image of its own.
FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends pgbouncer \
    && rm -rf /var/lib/apt/lists/* \
    && echo '"postgres" "postgres"' > /etc/pgbouncer/userlist.txt
COPY --chown=postgres pgbouncer.ini /etc/pgbouncer/
USER postgres
STOPSIGNAL SIGQUIT
CMD ["/usr/sbin/pgbouncer", "/etc/pgbouncer/pgbouncer.ini"]
