# From the repository's root: docker build -f deploy/Dockerfile -t think-proxy:0.2.0 .
FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY proxy proxy
COPY policies policies
# For AWS signing or traces, add: --build-arg EXTRAS='[guards,aws,otel]'
ARG EXTRAS="[guards]"
RUN python -m venv --without-pip /opt/think-proxy \
	&& python -m pip --python /opt/think-proxy/bin/python install --no-cache-dir --constraint constraints.txt ".${EXTRAS}"

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --no-log-init --home-dir /var/lib/think-proxy think-proxy \
	&& install -d -o 10001 -g 10001 -m 700 /var/lib/think-proxy
COPY --from=build /opt/think-proxy /opt/think-proxy
ENV PATH=/opt/think-proxy/bin:$PATH \
	IN_THINK_PROXY_IMAGE=1 \
	THINK_PROXY_HOST=0.0.0.0 \
	THINK_PROXY_PORT=8787 \
	THINK_PROXY_STATE_DIR=/var/lib/think-proxy/state
USER 10001:10001
VOLUME /var/lib/think-proxy
EXPOSE 8787
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s \
	CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['THINK_PROXY_PORT'])); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["think-proxy"]
CMD ["serve"]
