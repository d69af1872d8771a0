# The Caddyfile of `caddy`.
configs:
  caddy_settings:
    content: |
      {{- /* Nothing here may depend on the consumers: a change replaces Caddy, and ends its clients' connections. */ -}}
      {{- $values := .configs.caddy -}}
      {{- $sites := (index .endpoints "caddy-sites").address -}}
      {{- $port := "" -}}
      {{- if ne (print $values.https_port) "443"}}{{$port = printf ":%s" $values.https_port}}{{end -}}
      {
      	admin off
      	http_port {{.service.ports.http}}
      	https_port {{.service.ports.https}}
      	auto_https disable_redirects
      	on_demand_tls {
      		ask http://{{$sites}}/certificate
      	}
      	servers {
      		protocols h1 h2
      	}
      }

      http:// {
      	bind {{.service.host}}
      	redir https://{host}{{$port}}{uri} 308
      }

      https:// {
      	bind {{.service.host}}
      	tls {
      		on_demand
      		issuer acme {
      			dir {{quote $values.directory}}
      			{{- if $values.email}}
      			email {{quote $values.email}}
      			{{- end}}
      			{{- if $values.ca}}
      			trusted_roots {{quote .service.configs.caddy_ca}}
      			{{- else}}
      			# {{.service.configs.caddy_ca}} is empty, so the system's authorities count.
      			{{- end}}
      		}
      	}
      	route {
      		# Caddy closes a body when a connection is refused. One that it has read can still be sent later.
      		@small header_regexp Content-Length ^[0-9]{1,5}$$
      		vars @small body {http.request.body}

      		# The lookup has no body. Any answer but 200, such as the 404 for an unknown host, goes to the client.
      		reverse_proxy {{$sites}} {
      			method GET
      			rewrite /upstream?
      			lb_try_duration 30s
      			lb_try_interval 100ms
      			@found status 200
      			handle_response @found {
      				vars upstream {http.reverse_proxy.header.Upstream}
      			}
      		}

      		reverse_proxy {http.vars.upstream} {
      			lb_try_duration 30s
      			lb_try_interval 100ms
      			transport http {
      				# A kept connection would end with its replica, and take a request with it.
      				keepalive off
      			}
      		}
      	}
      }
