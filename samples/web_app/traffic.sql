-- Counts the visits that each site sends.

CREATE FUNCTION site_of AS 'referrers.site_of';

CREATE TABLE visits (page STRING, referrer STRING);

CREATE TABLE traffic AS
SELECT site_of(referrer) AS site, COUNT(*) AS visits FROM visits GROUP BY site;
