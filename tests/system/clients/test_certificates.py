"""Real clients accept the certificate of an inspected host, however unusual its name."""

import subprocess
import sys

import pytest

from tests.lab.needs import need_programs
from tests.lab.origins import server_context
from tests.lab.process import clean_environment, rule

LONG = ".".join(["a" * 63] * 3) + ".test"
NAMES = ["allowed.test", LONG, "under_score.test", "xn--bcher-kva.test"]
HOSTS = [*NAMES, "127.0.0.1", "[::1]"]

# Each program is given the CA, the proxy's port and the URLs. It prints each body, and fails on any error.
CURL = 'ca=$0 port=$1; shift; curl -sSfg --noproxy "" --cacert "$ca" --proxy "127.0.0.1:$port" -w "\\n" "$@"'
PYTHON = """
import http.client, ssl, sys, urllib.parse
context = ssl.create_default_context(cafile=sys.argv[1])
context.verify_flags |= ssl.VERIFY_X509_STRICT
context.hostname_checks_common_name = False
for url in map(urllib.parse.urlsplit, sys.argv[3:]):
    sock = http.client.socket.create_connection(("127.0.0.1", sys.argv[2]))
    sock.sendall(f"CONNECT {url.netloc} HTTP/1.1\\r\\n\\r\\n".encode())
    sock.recv(4096)
    connection = http.client.HTTPConnection(url.netloc)
    connection.sock = context.wrap_socket(sock, server_hostname=url.hostname)
    connection.request("GET", "/")
    print(connection.getresponse().read().decode())
"""
NODE = """
const [ca, port, ...urls] = process.argv.slice(2), {once} = require("events");
(async () => {
  for (const url of urls.map(each => new URL(each))) {
    const asking = require("http").request({host: "127.0.0.1", port, method: "CONNECT", path: url.host}).end();
    const [, socket] = await once(asking, "connect"), host = url.hostname.replace(/[[\\]]/g, "");
    const servername = require("net").isIP(host) ? "" : host;
    const options = {socket, host, servername, ca: require("fs").readFileSync(ca)};
    const createConnection = () => require("tls").connect(options);
    const [response] = await once(require("https").get(url, {createConnection}), "response");
    console.log(String(await once(response, "data")));
    socket.destroy();
  }
})();
"""
GO = """
package main
import ("crypto/tls"; "crypto/x509"; "fmt"; "io"; "net/http"; "net/url"; "os")
func main() {
    pem, _ := os.ReadFile(os.Args[1])
    roots := x509.NewCertPool()
    roots.AppendCertsFromPEM(pem)
    proxy := http.ProxyURL(&url.URL{Scheme: "http", Host: "127.0.0.1:" + os.Args[2]})
    client := http.Client{Transport: &http.Transport{Proxy: proxy, TLSClientConfig: &tls.Config{RootCAs: roots}}}
    for _, each := range os.Args[3:] {
        response, err := client.Get(each)
        if err != nil { panic(err) }
        body, _ := io.ReadAll(response.Body)
        fmt.Println(string(body))
    }
}
"""
JAVA = """
import java.io.*; import java.net.*; import java.security.*; import javax.net.ssl.*;
class Get {
    public static void main(String[] given) throws Exception {
        var roots = KeyStore.getInstance("PKCS12");
        roots.load(null, null);
        var reader = java.security.cert.CertificateFactory.getInstance("X.509");
        roots.setCertificateEntry("ca", reader.generateCertificate(new FileInputStream(given[0])));
        var trust = TrustManagerFactory.getInstance("PKIX");
        trust.init(roots);
        var context = SSLContext.getInstance("TLS");
        context.init(null, trust.getTrustManagers(), null);
        HttpsURLConnection.setDefaultSSLSocketFactory(context.getSocketFactory());
        var proxy = new Proxy(Proxy.Type.HTTP, new InetSocketAddress("127.0.0.1", Integer.parseInt(given[1])));
        for (int at = 2; at < given.length; at++)
            System.out.println(new String(new URL(given[at]).openConnection(proxy).getInputStream().readAllBytes()));
    }
}
"""
CLIENTS = {
    "curl": (["sh", "-c", CURL], None),
    "python": ([sys.executable, "get.py"], PYTHON),
    "node": (["node", "get.js"], NODE),
    "go": (["go", "run", "get.go"], GO),
    "java": (["java", "Get.java"], JAVA),
}


@pytest.mark.parametrize("flavour", ["serve", pytest.param("mitmdump", marks=pytest.mark.long)])
def test_each_client_accepts_each_kind_of_name(namespace, start, web, tmp_path, monkeypatch, flavour):
    need_programs("curl", "node", "go", "java")
    monkeypatch.setattr("trustme.idna.encode", lambda name, **_: name.encode())  # It refuses underscores.
    tls = server_context(*NAMES, "127.0.0.1", "::1")
    origins = {host: web(tls=tls, host="::1" if host == "[::1]" else "127.0.0.1") for host in HOSTS}
    allow = [rule(name, origins[name].port, inspect=True) for name in NAMES]
    allow += [
        {"host": host.strip("[]"), "port": origins[host].port, "protocol": "web", "inspect": True}
        for host in HOSTS[-2:]
    ]
    (tmp_path / "hosts").write_text("".join(f"127.0.0.1 {name}\n" for name in NAMES))
    proxy = start(allow, flavour=flavour, hosts_file=tmp_path / "hosts")
    environment = clean_environment(HOME=tmp_path, CGO_ENABLED=0, GOPROXY="off")
    for name, (command, source) in CLIENTS.items():
        if source:
            (tmp_path / command[-1]).write_text(source)
        # Java sends no SNI for a name with an underscore, so it is refused before any certificate is made.
        urls = [f"https://{host}:{origins[host].port}/" for host in HOSTS if not (name == "java" and "_" in host)]
        words = [*command, proxy.ca, str(proxy.port), *urls]
        result = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
        assert result.stdout.split() == ["hello"] * len(urls), f"{name}: {result.stderr}"
